"""Each family's inputs, calls and errors."""
