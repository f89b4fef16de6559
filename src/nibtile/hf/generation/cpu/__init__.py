"""Decode on a CPU: a whole step as one graph of kernels, and for other models their dense layers alone."""
