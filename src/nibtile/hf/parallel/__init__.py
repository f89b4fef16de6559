"""Tensor parallelism for a model that is being loaded."""
