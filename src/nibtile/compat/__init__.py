"""Other projects' calling conventions, as thin adapters."""

from nibtile.compat import flash_mla, lane_mla, mxfp4_mm, nvfp4_gemm

__all__ = ["flash_mla", "lane_mla", "mxfp4_mm", "nvfp4_gemm"]
