import copy
import io
import pickle
import re

import pytest
import torch

from nibtile import fp4
from nibtile.audit.comparing import same_bits
from nibtile.audit.inputs.views import scattered
from nibtile.audit.inputs.weights import random_weight
from nibtile.fp4 import reference
from tests.support.helpers import FLOATS
from tests.support.weights import every_code_and_scale


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_dequantize_every_code_with_every_scale(device, format, dtype):
    tensor = every_code_and_scale(format, device)
    expected = reference.dequantize(tensor).to(dtype)
    torch.testing.assert_close(tensor.dequantize(dtype), expected, rtol=0, atol=0, equal_nan=True)


def test_the_ends_of_the_scale_ranges(device):
    ones = torch.full((2, 16), 0x22, dtype=torch.uint8, device=device)
    values = fp4.FP4Tensor(ones, ones.new_tensor([[0], [255]]), "mxfp4").dequantize()
    assert (values[0].cpu() == 2.0**-127).all()
    assert values[1].isnan().all()
    values = fp4.FP4Tensor(ones, ones.new_tensor([[0x01, 0x7E], [0, 0x07]]), "nvfp4").dequantize()
    assert values[:, ::16].tolist() == [[2.0**-9, 448], [0, 7 * 2.0**-9]]


def test_the_low_nibble_comes_first(device):
    codes = torch.full((8,), 0xF1, dtype=torch.uint8, device=device)
    assert fp4.FP4Tensor(codes, codes.new_tensor([0x38]), "nvfp4", 2).dequantize()[:2].tolist() == [1, -12]


def test_strided_views_with_a_scale_for_each_row(device):
    weight = random_weight(15, 48, "nvfp4", device)
    parts = weight.codes.view(3, 5, 24), weight.scales.view(3, 5, 3), torch.rand(3, 5, device=device)
    codes, scales, global_scale = map(scattered, parts)
    tensor = fp4.FP4Tensor(codes, scales, "nvfp4", global_scale)
    assert tensor.shape == (3, 5, 48)
    assert torch.equal(tensor.dequantize(torch.float64), reference.dequantize(tensor))


def test_torchs_own_dtypes_are_viewed():
    weight = random_weight(4, 32, "nvfp4", "cpu")
    codes, scales = weight.codes.view(torch.float4_e2m1fn_x2), weight.scales.view(torch.float8_e4m3fn)
    tensor = fp4.FP4Tensor(codes, scales, "nvfp4", torch.tensor([0.5]))
    assert (tensor.codes.dtype, tensor.scales.dtype, tensor.global_scale.shape) == (torch.uint8, torch.uint8, ())
    assert tensor.codes.data_ptr() == codes.data_ptr()
    assert tensor.nbytes == 4 * 16 + 4 * 2 + 4
    assert tensor.to("meta").global_scale.is_meta


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_packed_weight_keeps_its_bytes(device, format):
    weight = random_weight(33, 96, format, device)
    packed = fp4.pack(fp4.FP4Tensor(scattered(weight.codes), scattered(weight.scales), format, weight.global_scale))
    assert (packed.shape, packed.format, packed.nbytes) == (weight.shape, format, weight.nbytes)
    assert fp4.pack(packed) is packed
    file = io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    for each in (packed, packed.to("cpu"), copy.deepcopy(packed), torch.load(file, weights_only=False)):
        plain = fp4.unpack(each)
        assert same_bits(plain.codes, weight.codes)
        assert same_bits(plain.scales, weight.scales)
        assert format == "mxfp4" or same_bits(plain.global_scale, weight.global_scale)


def test_a_pickle_names_only_public_paths():
    stored = pickle.dumps(fp4.pack(random_weight(4, 32, "nvfp4", "cpu")), protocol=2)
    assert set(re.findall(rb"(nibtile\S*)\n(\w+)", stored)) == {
        (b"nibtile.fp4", b"pack"),
        (b"nibtile.fp4", b"FP4Tensor"),
    }


BYTES = torch.zeros(2, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp4.FP4Tensor(BYTES, BYTES[:, :1], "nvfp4"), r"scales has shape \[2, 1\], but must have \[2, 2\]"),
        (lambda: fp4.FP4Tensor(BYTES[:, :12], BYTES, "nvfp4"), "K = 24, but K must be a multiple of nvfp4's block"),
        (lambda: fp4.FP4Tensor(BYTES.float(), BYTES, "nvfp4"), "codes has dtype torch.float32"),
        (lambda: fp4.FP4Tensor(BYTES, BYTES[:, :1].view(torch.float8_e4m3fn), "mxfp4"), "scales has dtype"),
        (lambda: fp4.FP4Tensor(BYTES, BYTES[:, :1], "mxfp4").dequantize(torch.int8), "dtype is torch.int8"),
        (lambda: fp4.pack(BYTES), "weight is a Tensor, but must be an FP4Tensor"),
        (lambda: fp4.pack(fp4.quantize(torch.ones(32), "mxfp4")), r"weight has shape \[32\], but must have \[N, K\]"),
        (lambda: fp4.unpack(BYTES), "packed is a Tensor"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
