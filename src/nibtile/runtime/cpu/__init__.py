"""What the cpu tier's kernels are written in, and how they are compiled and launched."""
