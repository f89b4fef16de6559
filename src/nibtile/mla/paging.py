"""What a cache's shapes say about its pages, for both tiers."""

from typing import NamedTuple

from torch import Tensor


class Paging(NamedTuple):
    page_size: int  # 0 without a table
    pool_size: int  # the pages of a pool, or the tokens of a request's own slab
    capacity: int  # the most keys that a request can have


def paging_of(cache: Tensor, block_table: Tensor | None, slab_page_size: int) -> Paging:
    outer, tokens = cache.shape[:2]
    if block_table is None:
        return Paging(0, 0, tokens)
    if slab_page_size:
        return Paging(slab_page_size, tokens, min(block_table.shape[1] * slab_page_size, tokens))
    return Paging(tokens, outer, block_table.shape[1] * tokens if outer else 0)
