"""The hopper tier."""
