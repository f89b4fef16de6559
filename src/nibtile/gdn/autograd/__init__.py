"""The autograd functions. Only the inputs are kept for a backward."""
