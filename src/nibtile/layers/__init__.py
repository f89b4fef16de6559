"""What stands around the FP4 GEMMs in a decode step."""
