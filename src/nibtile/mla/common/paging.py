"""From a request's keys to their places in the cache. Gluon kernels use these too."""

import triton
import triton.language as tl


@triton.jit
def read_count(counts: tl.tensor, request: tl.tensor, wanted: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A request's entry of a vector on the device, kept between 0 and `most`."""
    return tl.minimum(tl.maximum(tl.load(counts + request, mask=wanted, other=0), 0), most).to(tl.int32)


@triton.jit
def key_range(
    lengths: "tl.tensor | None", first_keys: "tl.tensor | None", request: tl.tensor, real: tl.tensor, most: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first key and its length. One that is not `real` has no keys."""
    length = tl.where(real, most, 0) if lengths is None else read_count(lengths, request, real, most)
    return length * 0 if first_keys is None else read_count(first_keys, request, real, length), length


@triton.jit
def load_entries(
    table: "tl.tensor | None",
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """The table's entries for the tile of keys from `start` on: a scalar if they share one."""
    if table is None:
        return 0
    else:
        keys = start if PAGE_SIZE % BLOCK_N == 0 else start + tl.arange(0, BLOCK_N)
        return tl.load(table + tl.cast(keys // PAGE_SIZE, tl.int64) * stride, mask=keys < end, other=0)


@triton.jit
def place_keys(
    start: tl.tensor,
    steps: tl.tensor,
    entries: tl.tensor,
    request: tl.tensor,
    pool_size: tl.tensor,
    page_tokens: tl.tensor,
    MODE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where keys `start + steps` are on the cache's first two axes, and whether the cache has them."""
    if MODE == "contiguous":
        outer, inner, valid = request, steps.to(tl.int64) + start, True
    else:
        valid = (entries >= 0) & (entries < pool_size)
        if len(entries.shape) < len(steps.shape):  # one page: the addresses then differ by constants
            within = steps.to(tl.int64) + start % PAGE_SIZE
        else:
            within = (start + steps) % PAGE_SIZE
        if MODE == "pages":
            outer, inner = entries, within
        elif MODE == "rows":  # slots, of a cache that is one matrix
            outer, inner = entries * 0, entries.to(tl.uint32)
        elif MODE == "slots":
            outer, inner = entries.to(tl.int32) // page_tokens, entries.to(tl.int32) % page_tokens
        else:
            outer, inner = request, entries.to(tl.int64) * PAGE_SIZE + within
            valid &= inner < pool_size
    return outer.to(tl.int64), inner.to(tl.int64), valid
