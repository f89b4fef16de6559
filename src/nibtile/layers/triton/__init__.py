"""For any GPU that the triton tier serves."""
