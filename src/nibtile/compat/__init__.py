"""Other projects' calling conventions, as thin adapters."""

from nibtile.compat import lane_mla, mxfp4_mm, nvfp4_gemm

__all__ = ["lane_mla", "mxfp4_mm", "nvfp4_gemm"]
