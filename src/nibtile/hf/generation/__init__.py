"""Generating from one prompt as fast as the GPU allows."""
