"""Random shapes, strides and dtypes, drawn so that they reach every configuration of the tuning rules."""
