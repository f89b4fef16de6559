"""The cpu tier. It reads weights in the plain layout, so a model holds no second copy of them."""
