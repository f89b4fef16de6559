"""The fused solve. A case is (B, T, H), with K = 128, bf16 keys and a gate."""

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Call, Case
from benchmarks.peers import gdn as peers
from nibtile import gdn
from nibtile.gdn import reference

SHAPES = [
    *((1, 256, 8), (1, 512, 8), (1, 1024, 8), (1, 2048, 8), (2, 2048, 4), (1, 4096, 4), (1, 8192, 2)),
    *((1, 8192, 4), (1, 8192, 8), (1, 8192, 16), (1, 16384, 8), (2, 16384, 16), (2, 16384, 32)),
]


def fused(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    return lambda: gdn.chunk_gated_delta_rule_fwd_kkt_solve(k, g, beta)


def unfused(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    return lambda: gdn.solve_tril(gdn.chunk_scaled_dot_kkt_fwd(k, g, beta), output_dtype=k.dtype)


def error(name: str, result: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> float:
    sample = slice(-1, None), slice(-256, None)
    expected = reference.kkt_solve(k[sample], None if name == "flashqla_ungated" else g[sample], beta[sample])
    return harness.relative_error(result[sample], expected)


def solve_case(
    group: str, batch: int, tokens: int, heads: int, key_norm: float, rivals: dict[str, harness.Prepare]
) -> Case:
    def make_inputs() -> tuple[Tensor, Tensor, Tensor]:
        directions = 3 * harness.normal(heads, 128) + harness.normal(batch, tokens, heads, 128)  # of cosine 0.9
        g = -0.01 * torch.rand(batch, tokens // 64, 64, heads, device="cuda").cumsum(2).flatten(1, 2)
        return key_norm * torch.nn.functional.normalize(directions, dim=-1), g, torch.rand_like(g)

    read_bytes = batch * tokens * heads * (128 * 2 + 8)
    return Case(group, (batch, tokens, heads), read_bytes, make_inputs, error, fused, rivals, peers.forget_tuning)


if __name__ == "__main__":
    rivals = {each.__name__: each for each in (peers.fla_fused, peers.fla_unfused, peers.flashqla_ungated)}
    cases = [solve_case("solve", *shape, 1, rivals | {"nibtile_unfused": unfused}) for shape in SHAPES]
    # Keys of norm 2 send every chunk through the float32 branch.
    harness.main("gdn", [*cases, solve_case("solve_redone", 1, 8192, 8, 2, {})])
