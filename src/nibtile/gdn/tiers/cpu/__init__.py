"""The cpu tier: the rule a token at a time, with the convolution and the norm around it."""
