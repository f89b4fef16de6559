"""FP8 weights, which FP4 checkpoints often mix in. Inputs are not quantised. No name here is public."""
