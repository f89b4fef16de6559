"""The gated delta rule, its solve and the rest of its layer."""

from torch import Tensor

from benchmarks import harness
from nibtile import gdn
from nibtile.bench.cases.gdn import layer_cases, rule_case, solve_case, training_case
from nibtile.bench.cases.kda import kda_case
from nibtile.bench.peers import gdn as peers
from nibtile.bench.timing import Call

SHAPES = [
    *((1, 256, 8), (1, 512, 8), (1, 1024, 8), (1, 2048, 8), (2, 2048, 4), (1, 4096, 4), (1, 8192, 2)),
    *((1, 8192, 4), (1, 8192, 8), (1, 8192, 16), (1, 16384, 8), (2, 16384, 16), (2, 16384, 32)),
]
RULE_SHAPES = [(1, 2048, 16, 32), (1, 8192, 16, 32), (1, 32768, 4, 8), (8, 2048, 16, 32), (4, 4096, 16, 16)]
KDA_SHAPES = [(1, 8192, 32), (8, 2048, 32), (1, 32768, 8)]
KDA_GROUPS = "kda_bounded", "kda_forward", "kda_training"


def unfused(k: Tensor, g: Tensor, beta: Tensor) -> Call:
    return lambda: gdn.solve_tril(gdn.chunk_scaled_dot_kkt_fwd(k, g, beta), output_dtype=k.dtype)


if __name__ == "__main__":
    rivals = {each.__name__: each for each in (peers.fla_fused, peers.fla_unfused, peers.flashqla_ungated)}
    cases = [solve_case("solve", *shape, 1, rivals | {"nibtile_unfused": unfused}) for shape in SHAPES]
    cases.append(solve_case("solve_redone", 1, 8192, 8, 2, {}))  # keys of norm 2 take the float32 branch
    cases += [rule_case(group, shape) for group in ("forward", "weak_gates", "unit_keys") for shape in RULE_SHAPES]
    cases += [rule_case("packed", (256, 512, 16, 32)), rule_case("correlated", RULE_SHAPES[1])]
    cases += [training_case("training", shape) for shape in RULE_SHAPES]
    cases.append(training_case("training_correlated", RULE_SHAPES[1]))
    cases += [rule_case("decode", (batch, 1, 16, 32)) for batch in (1, 8, 64, 256)]
    cases += [*layer_cases(1, 8192), *layer_cases(64, 1)]
    cases += [kda_case(group, shape) for group in KDA_GROUPS for shape in KDA_SHAPES]
    cases.append(kda_case("kda_softplus", KDA_SHAPES[0]))
    cases += [kda_case("kda_decode", (batch, 1, 32)) for batch in (1, 8, 64)]
    harness.main("gdn", cases)
