import math

import pytest
import torch

from rtp_llm_mori.formats.fp8 import FP8_DTYPES, dequantize_fp8, quantize_fp8, to_fnuz
from rtp_llm_mori.formats.mxfp4 import dequantize_mxfp4, quantize_mxfp4
from tests.reference import E2M1


def by_the_specification(block):
    """OCP MX 6.3: scale by the largest power of two in the block, then round to nearest even and saturate."""
    largest = max(map(abs, block))
    exponent = max(math.frexp(largest)[1] - 1 - 2, -127) if largest else -127
    nearest = [min(range(8), key=lambda c: (abs(abs(v) / 2.0**exponent - E2M1[c]), c % 2)) for v in block]
    return [code + 8 * (math.copysign(1, v) < 0) for code, v in zip(nearest, block, strict=True)], exponent + 127


def test_mxfp4_quantisation_follows_the_specification():
    torch.manual_seed(0)
    ties = torch.arange(32) / 4
    blocks = torch.cat([torch.stack([ties, -ties, ties * 0]), torch.randn(20, 32)])
    values = torch.cat([blocks * 2.0**exponent for exponent in (-140, -126, -125, -3, 0, 60, 124)])
    codes, scales = quantize_mxfp4(values)
    unpacked = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    assert list(zip(unpacked.tolist(), scales[:, 0].tolist(), strict=True)) == [
        by_the_specification(block) for block in values.tolist()
    ]


def test_without_clipping_the_scale_is_the_smallest_that_holds_the_block():
    largest = torch.tensor([3, 3.01, 6, 6.01, 7.9])
    _, scales = quantize_mxfp4(largest[:, None].expand(-1, 32), clip=False)
    assert scales.flatten().tolist() == [126, 127, 127, 128, 128]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_block(value):
    values = torch.ones(64)
    values[3] = value
    restored = dequantize_mxfp4(*quantize_mxfp4(values))
    assert restored[:32].isnan().all() and restored[32:].eq(1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_mxfp4_byte_and_scale_expands_exactly(dtype):
    codes, scales = torch.arange(256).byte().expand(255, -1), torch.arange(255).byte()[:, None].expand(-1, 16)
    row = [E2M1[nibble] for byte in range(256) for nibble in (byte & 15, byte >> 4)]
    expected = torch.tensor(row, dtype=torch.float64) * 2.0 ** (scales[:, :1].double() - 127)
    assert torch.equal(dequantize_mxfp4(codes, scales, dtype), expected.to(dtype))


def test_every_finite_ocp_code_keeps_its_value_as_fnuz():
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn)
    codes = codes[~codes.isnan()][None]
    converted, scale = to_fnuz(codes, torch.ones(1, 1))
    assert converted.dtype == torch.float8_e4m3fnuz
    assert torch.equal(dequantize_fp8(converted, scale), codes.float())


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_tiny_negatives_and_empty_blocks_quantise_to_zero(dtype):
    values = torch.zeros(1, 200)
    values[0, :3] = torch.tensor([1, -1e-9, -0.0])
    codes, scale = quantize_fp8(values, 128, dtype)
    torch.testing.assert_close(dequantize_fp8(codes, scale), values.round(), rtol=1e-6, atol=0)
    assert scale.isfinite().all() and not codes.isnan().any()  # minus zero is NaN in FNUZ
