"""The layers that an engine fuses into one GEMM. They are quantised alike, and share a tensor scale."""

from collections import defaultdict
from collections.abc import Mapping

# By their stored names, as in vLLM 0.36. A row holds for a module that has its first name.
_FUSED = [
    ("q_proj", "k_proj", "v_proj", "g_proj", "output_gate_proj"),
    ("k_proj", "v_proj"),
    ("f_a_proj", "q_proj", "b_proj", "g_a_proj"),
    ("f_proj", "q_proj", "b_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("wq", "wk", "wv"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("key_proj", "value_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("wkv", "wq_a", "wgate"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("fc1", "fc3"),
]


def fused_groups(stored: Mapping[str, str]) -> list[list[str]]:
    """Of its keys, by each one's stored name. A layer that is fused with none is a group by itself."""
    siblings: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, stored_name in stored.items():
        parent, _, leaf = stored_name.rpartition(".")
        siblings[parent][leaf] = name
    groups = {name: [name] for name in stored}
    for names in siblings.values():
        for row in (row for row in _FUSED if row[0] in names):
            joined = list(dict.fromkeys(each for leaf in row if leaf in names for each in groups[names[leaf]]))
            groups |= dict.fromkeys(joined, joined)
    return list({id(each): each for each in groups.values()}.values())
