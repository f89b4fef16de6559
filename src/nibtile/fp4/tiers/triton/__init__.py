"""The triton tier."""
