"""Private: what the operator families share. Only `runtime.kernels` imports Triton."""
