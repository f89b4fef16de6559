"""The gradients of the rule, of the convolution and of the norm."""
