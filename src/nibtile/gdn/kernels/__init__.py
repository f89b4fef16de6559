"""The triton tier."""

from nibtile.gdn.kernels.chunk_cumsum import cumsum
from nibtile.gdn.kernels.kkt_solve import kkt
from nibtile.gdn.kernels.tril_solve import solve_tril

__all__ = ["cumsum", "kkt", "solve_tril"]
