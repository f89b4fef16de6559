"""Gluon kernels on `mma.sync` and `cp.async`. The hopper tier takes them too."""
