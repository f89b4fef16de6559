"""Decode on a GPU: the loop, and a whole step as one CUDA graph."""
