"""Models with FP4 weights: which layers get them, and loading, converting and saving such models."""
