"""The kernels of `gdn.tiers.triton.backward`, for the calls that the Hopper forward takes."""
