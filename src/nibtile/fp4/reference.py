"""The definitions, by table look-up and nearest-neighbour search.

Values and products are float64. A quantiser's bytes depend on how its float32 steps round, so those stay float32.
"""

import torch
from torch import Tensor

from nibtile.fp4.formats import GPTQ_SCALES
from nibtile.fp4.tensor import FP4Tensor

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
_E8M0 = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan], dtype=torch.float64)


def dequantize(x: FP4Tensor) -> Tensor:
    codes = torch.stack([x.codes & 15, x.codes >> 4], -1).flatten(-2).long()
    table, block = (_E4M3, 16) if x.format == "nvfp4" else (_E8M0, 32)
    values = torch.cat([_E2M1, -_E2M1]).to(x.device)[codes]
    values *= table.to(x.device)[x.scales.long()].repeat_interleave(block, -1)
    return values if x.global_scale is None else values * x.global_scale.double()[..., None]


def quantize(x: Tensor, format: str, rule: str | None = None, global_scale: Tensor | None = None) -> FP4Tensor:
    """Runs on the CPU, whose float32 division is exact."""
    blocks = x.cpu().float().unflatten(-1, (-1, 16 if format == "nvfp4" else 32))
    finite = blocks.isfinite().all(-1)
    blocks = blocks.where(finite[..., None], 0)
    amax = blocks.abs().amax(-1)
    if format == "mxfp4":
        half_f, p_plus_1 = amax.double().frexp()
        f = 2 * half_f
        up = {"even": f >= 1.75, "floor": f >= 2, "rceil": f > 1.5, "ceil": f > 1}[rule or "even"]
        scales = (127 + (p_plus_1 - 1) - 2 + up).clamp(0, 254).where(amax > 0, 0).long()
        scaled = blocks.double() / _E8M0[scales][..., None]
    else:
        if global_scale is None:
            divisor = torch.tensor(6 * 256.0 if rule == "search" else 6 * 448.0)
            global_scale = (amax.max() / divisor).clamp(min=2.0**-118) if amax.any() else torch.tensor(1.0)
        global_scale = global_scale.cpu()
        g = global_scale[..., None]
        scales = _nearest((amax / torch.tensor(6.0) / g).clamp(2.0**-9, 448), _E4M3[:127])
        if rule == "search":
            tried = torch.stack([(scales + step).clamp(1, 126) for step in range(-2, 7)])
            s, magnitudes = _E4M3[tried].float()[..., None], blocks.abs()
            rounded = _E2M1[_nearest(magnitudes * (1 / g[..., None] / s), _E2M1)].float()
            errors = ((magnitudes * (1 / g[..., None])).clamp(max=2**16) - rounded * s).square()
            while errors.shape[-1] > 1:
                errors = errors[..., 0::2] + errors[..., 1::2]
            overflows = (rounded * s * g[..., None]).to(x.dtype).isinf().any(-1)
            scales = tried.gather(0, errors[..., 0].masked_fill(overflows, torch.inf).argmin(0, keepdim=True))[0]
        scaled = blocks * (1 / g / _E4M3[scales].float())[..., None]
    codes = _nearest(scaled.abs(), _E2M1)
    values = _E2M1[codes] * (_E8M0[scales] if format == "mxfp4" else _E4M3[scales] * g.double())[..., None]
    codes = (codes - values.float().to(x.dtype).isinf().long() + 8 * blocks.signbit()).flatten(-2)
    scales = scales.where(finite, 0x7F if format == "nvfp4" else 0xFF)
    return FP4Tensor((codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), scales.byte(), format, global_scale).to(
        x.device
    )


def gptq_block(values: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and errors of `GptqBlockParams`, in NVFP4."""
    values, upper, (first, count) = values.cpu().double(), upper.cpu().double(), GPTQ_SCALES["nvfp4"]
    steps = torch.arange(first, first + count)[:, None]
    tried = (_nearest(values.abs().amax(0) / 6, _E4M3[:127]) + steps).clamp(1, 126)
    codes, errors = [], list[Tensor]()
    for i, value in enumerate(values):
        wanted = value - sum(upper[j, i] * error for j, error in enumerate(errors))
        code = _nearest(wanted.abs() / _E4M3[tried], _E2M1)
        codes.append(code + 8 * (wanted < 0))
        errors.append((wanted - _E2M1[code] * _E4M3[tried] * wanted.sign()) / upper[i, i])
    best, rows = torch.stack(errors).square().sum(0).argmin(0), torch.arange(values.shape[1])
    return torch.stack(codes)[:, best, rows].byte(), tried[best, rows].byte(), torch.stack(errors)[:, best, rows]


def fp8_rows(x: Tensor) -> Tensor:
    """x's values as FP8 activations."""
    scale = (_largest(x.cpu().float()) / torch.tensor(448.0)).clamp(min=2.0**-118)
    scaled = x.cpu().float() * (1 / scale)
    values = _E4M3[_nearest(scaled.abs(), _E4M3[:127])] * scaled.sign() * scale
    return values.where(scale.isfinite(), torch.nan).to(x.device)


def fp8_weight(weight: FP4Tensor) -> Tensor:
    """Its values beside FP8 activations. Ties go away from zero."""
    is_nvfp4, grid = weight.format == "nvfp4", _E4M3[:127].to(weight.device)
    largest = _largest((_E4M3 if is_nvfp4 else _E8M0).to(weight.device)[weight.scales.long()])
    bounded = largest.clamp(min=2.0**-9 if is_nvfp4 else 2.0**-115)
    scale = bounded / (2 * bounded.frexp().mantissa) * (6 / 128 if is_nvfp4 else 1 / 64)
    scaled = dequantize(FP4Tensor(weight.codes, weight.scales, weight.format)) / scale
    values = grid[torch.bucketize(scaled.abs(), (grid[1:] + grid[:-1]) / 2, right=True)] * scaled.sign() * scale
    return values if weight.global_scale is None else values * weight.global_scale.double()[..., None]


def linear(
    x: Tensor,
    weight: FP4Tensor,
    bias: Tensor | None = None,
    activations: str | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    if activations == "fp8":
        return fp8_rows(x) @ fp8_weight(weight).T + (0 if bias is None else bias.double())
    if activations == "nvfp4" and input_scale is None:  # each row is a tensor of its own
        x = torch.stack([dequantize(quantize(row, "nvfp4")) for row in x.flatten(0, -2)]).view(x.shape)
    elif activations is not None:
        x = dequantize(quantize(x, activations, global_scale=input_scale))
    return x.double() @ dequantize(weight).T + (0 if bias is None else bias.double())


def matmul(a: FP4Tensor, b: FP4Tensor) -> Tensor:
    return dequantize(a) @ dequantize(b).T


def moe(
    x: Tensor,
    gate_up: FP4Tensor,
    down: FP4Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    limit: float | tuple[float, float] | None = None,
    weigh_inputs: bool = False,
    activations: str | None = None,
) -> Tensor:
    """Every expert on every token, and then only the chosen ones' results."""
    out, weights = torch.zeros_like(x, dtype=torch.float64), expert_weights.double()[..., None]

    def rounded(rows: Tensor) -> Tensor:
        return rows if activations is None else fp8_rows(rows.to(x.dtype))

    matrices = map(dequantize if activations is None else fp8_weight, (gate_up, down))
    for expert, (first, second) in enumerate(zip(*matrices, strict=True)):
        rows = rounded(x.double()[..., None, :] * (weights if weigh_inputs else 1))
        both = rows @ first.T + (0 if gate_up_bias is None else gate_up_bias[expert].double())
        result = rounded(activated(both, activation, gated, limit)) @ second.T
        result = result + (0 if down_bias is None else down_bias[expert].double())
        out += (result * (1 if weigh_inputs else weights)).where((expert_ids == expert)[..., None], 0).sum(-2)
    return out


def activated(
    both: Tensor, activation: str, gated: bool = True, limit: float | tuple[float, float] | None = None
) -> Tensor:
    function = {
        "silu": lambda x: x * x.sigmoid(),
        "gelu": lambda x: x * (-x / 2**0.5).erfc() / 2,
        "gelu_tanh": lambda x: x * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
        "relu": lambda x: x.relu(),
        "relu2": lambda x: x.relu().square(),
        "clamped_swiglu": lambda x: x * (1.702 * x).sigmoid(),
    }[activation]
    if not gated:
        return function(both)
    (gate, up), is_gpt_oss = both.chunk(2, -1), activation == "clamped_swiglu"
    limit = limit or (7 if is_gpt_oss else torch.inf)
    most_gate, most_up = limit if isinstance(limit, tuple) else (limit, limit)
    return function(gate.clamp(max=most_gate)) * (up.clamp(-most_up, most_up) + is_gpt_oss)


def _largest(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows.abs(), (0, 1)).amax(-1, keepdim=True)


def _nearest(values: Tensor, table: Tensor) -> Tensor:
    """The index of the nearest entry of a rising table, the even one on a tie."""
    midpoints, values = (table[1:] + table[:-1]) / 2, values.double().contiguous()
    down, up = torch.bucketize(values, midpoints), torch.bucketize(values, midpoints, right=True)
    return down.where(down % 2 == 0, up)
