"""A model's folder as files and tensors. Nothing here imports transformers."""
