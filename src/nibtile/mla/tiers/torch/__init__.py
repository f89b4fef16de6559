"""The torch tier."""
