"""Gluon kernels on `mma.sync` and `cp.async`, for sm_80 to sm_89 and sm_120."""
