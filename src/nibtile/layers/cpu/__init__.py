"""Kernels for the cpu tier's decode step. Their rows are float32."""
