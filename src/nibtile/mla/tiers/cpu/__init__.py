"""The cpu tier: attention over the compressed cache, for decode."""
