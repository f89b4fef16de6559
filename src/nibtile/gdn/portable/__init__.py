"""The torch tier, which computes in float32."""

from nibtile.gdn.portable.layer import conv, norm
from nibtile.gdn.portable.rule import chunked_rule
from nibtile.gdn.portable.solve import cumsum, kkt, solve_tril

recurrent_rule = chunked_rule  # its chunks shrink to the sequences

__all__ = ["chunked_rule", "conv", "cumsum", "kkt", "norm", "recurrent_rule", "solve_tril"]
