"""The kernels of `gdn.kernels.backward`, for the calls that the Hopper forward takes."""
