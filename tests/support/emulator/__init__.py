"""Runs compiled PTX on CPU tensors, for the kernels that Triton's interpreter cannot run."""
