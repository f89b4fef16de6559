"""The public operators: check, allocate, call the op."""
