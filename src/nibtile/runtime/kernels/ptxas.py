"""Keeping ptxas 12.8 from miscompiling wgmma's descriptors.

Triton makes each descriptor by adding a 64-bit constant to a tile's address. Where tiles of two swizzles take the same
address in turn, ptxas may make those sums before it has the address. The wgmma then reads other memory, silently or
with a fault. Sums in two 32-bit halves are assembled correctly.
"""

import functools
import re
from collections import defaultdict

from nibtile.runtime.kernels.triton_internals import rewrite_ptx

_SUM = re.compile(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);")


def with_descriptors_in_halves(ptx: str) -> str:
    """Changes only those sums. The lower half has an address and a stride, which never carry."""
    descriptors = set(re.findall(r"%rd\d+", " ".join(re.findall(r"wgmma\.mma_async.*", ptx))))
    uppers = defaultdict[str, set[int]](set)
    for result, address, constant in _SUM.findall(ptx):
        if result in descriptors:
            uppers[address].add(int(constant) >> 32)

    def in_halves(found: re.Match[str]) -> str:
        result, address, constant = found.groups()
        if result not in descriptors or len(uppers[address]) == 1:
            return found[0]
        upper, lower = divmod(int(constant) % 2**64, 2**32)
        return (
            f"{{ .reg .b32 lower, upper; mov.b64 {{lower, upper}}, {address}; add.u32 lower, lower, {lower}; "
            f"add.u32 upper, upper, {upper}; mov.b64 {result}, {{lower, upper}}; }}"
        )

    return _SUM.sub(in_halves, ptx)


@functools.cache
def wgmma_options() -> dict[str, str]:
    """For every launch on sm_90."""
    return rewrite_ptx(with_descriptors_in_halves)
