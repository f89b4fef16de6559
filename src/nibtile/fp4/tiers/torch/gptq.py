"""One block of GPTQ, under all candidate scales at once."""

import torch

from nibtile.fp4.formats import GPTQ_SCALES
from nibtile.fp4.params import GptqBlockParams
from nibtile.fp4.tiers.torch.minifloats import round_minifloat, scale_values


def gptq_block(params: GptqBlockParams) -> None:
    values, upper, format, codes, scales, errors = params
    amax, (first, count) = values.abs().amax(0), GPTQ_SCALES[format]
    steps = torch.arange(first, first + count, dtype=torch.int32, device=values.device)[:, None]
    if format == "nvfp4":
        tried = (round_minifloat((amax / 6).clamp_(max=448), 3, -6)[1] + steps).clamp_(1, 126)
    else:
        tried = ((amax.view(torch.int32) >> 23) - 2 + steps).clamp_(1, 252)
    scale = scale_values(tried, format)
    multiplier, rest = scale.reciprocal(), values[:, None].repeat(1, count, 1)
    nibbles = torch.empty_like(rest, dtype=torch.uint8)
    for i, value in enumerate(rest):  # each gives its place to its error
        rounded, code = round_minifloat((value.abs() * multiplier).clamp_(max=6), 1, 0)
        nibbles[i] = code + 8 * value.signbit()
        value.sub_((rounded * scale).copysign_(value)).div_(upper[i, i])
        rest[i + 1 :].addcmul_(upper[i, i + 1 :, None, None], value, value=-1)
    best = rest.square().sum(0).argmin(0, keepdim=True)
    scales.copy_(tried.gather(0, best)[0])
    codes.copy_(nibbles.take_along_dim(best[None], 1)[:, 0])
    errors.copy_(rest.take_along_dim(best[None], 1)[:, 0])
