"""The gradients of the linear layer and of the experts."""
