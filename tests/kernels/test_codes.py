"""Every code and scale byte, read back exactly through the GEMM by multiplying with a diagonal matrix."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from rtp_llm_mori.kernels.gemm.heuristics import Tile
from rtp_llm_mori.kernels.runtime.arch import Decode
from tests.kernels.layers import Layer, anywhere, in_interpreter, needs_triton
from tests.ranks import IS_TRITON_3_6, needs_amd_interpreter
from tests.reference import dense

INNER = 128


def read_back(layer, tile, diagonal, scale=None):
    """Expert 0's down matrix [H, INNER], times the diagonal."""
    ids = diagonal.new_zeros(INNER, 1, dtype=torch.int32)
    out = diagonal.new_empty(INNER, layer.config.hidden_size, dtype=layer.case.dtype)
    plan, routes = layer.sorting(tensors := (ids, None, diagonal, scale, out))
    layer.executor.kernels.down.add(plan, tile, routes, *plan.arguments[2:], gathered=False, handoff=False)
    plan(tensors)
    return out.T.double()


def every_mxfp4(weights):
    """Row r has scale byte r or, in its odd groups, a nearby one. Each group holds all codes, shifted by the row."""
    row, column = torch.arange(256)[:, None], torch.arange(INNER)
    codes = (row + column + column // 16 * 3) % 16
    scale = (row ^ (torch.arange(INNER // 32) % 2 * 5)).clamp(max=254)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return replace(weights, down=packed[None].to(weights.down), down_scale=scale[None].to(weights.down))


def mxfp4_codes(device, decode, arch="cpu"):
    from rtp_llm_mori.kernels.runtime.interpreter import INTERPRETED

    shape = {"hidden_size": 256, "intermediate_size": INNER, "expert_num": 1, "moe_k": 1}
    layer = Layer(device, "mxfp4", arch=arch, decode=decode, edit=every_mxfp4, **shape)
    exact, checked = dense(layer.weights, "down", 0), torch.tensor(False, device=device)
    # The interpreter's `dot_scaled` takes its activations through float16.
    far = 2.0**10 if decode is Decode.NATIVE and INTERPRETED else 2.0**120
    # On Hopper the first tile goes through mma.sync and the second through wgmma.
    for tile in (Tile(32, 64, 128, 2, 2), Tile(128, 128, 128, 4, 2)):
        for activation in (1 / far, 1.0, far):
            expected = exact * activation
            out = read_back(layer, tile, torch.eye(INNER, device=device).bfloat16() * activation)
            # The other products are beyond bfloat16's normal numbers.
            fits = (expected == 0) | (expected.abs() >= 2.0**-126) & (expected.abs() < 2.0**128)
            wrong = layer.weights.down_scale[0].repeat_interleave(32, 1)[fits & (out != expected)].unique().tolist()
            assert not wrong, f"scale bytes {wrong} with {tile} and activations of {activation}"
            checked = checked | fits
    assert checked.all()


@anywhere
@pytest.mark.parametrize("decode", list(Decode))
def test_mxfp4_with_tiny_ordinary_and_huge_activations(run, decode):
    if IS_TRITON_3_6 and run is in_interpreter and decode is Decode.NATIVE:
        pytest.skip(needs_amd_interpreter.kwargs["reason"])
    run(mxfp4_codes, decode)


@needs_triton
@needs_amd_interpreter
def test_mxfp4_through_fnuz():
    in_interpreter(mxfp4_codes, Decode.FP8, "gfx942")


def every_fp8(dtype, weights):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0).to(dtype).view(torch.uint8)
    down = codes[(torch.arange(256)[:, None] + torch.arange(INNER)) % 256].view(dtype)[None].to(weights.down.device)
    gate_up = weights.gate_up.float().clamp(-240, 240).to(dtype)
    return replace(weights, gate_up=gate_up, down=down, down_scale=torch.full_like(weights.down_scale, 0.25))


def fp8_codes(device, arch="cpu"):
    shape = {"hidden_size": 256, "intermediate_size": INNER, "expert_num": 1, "moe_k": 1}
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        layer = Layer(device, "fp8_block", arch=arch, edit=partial(every_fp8, dtype), **shape)
        ones = torch.eye(INNER, device=device).to(layer.case.fp8_dtype)
        out = read_back(layer, Tile(128, 128, 128, 8, 2), ones, torch.ones(INNER, 1, device=device))
        lacks_some = dtype == torch.float8_e4m3fnuz != layer.case.fp8_dtype
        assert (out - dense(layer.weights, "down", 0)).abs().max() <= (0.25 * 2**-10 if lacks_some else 0)


@anywhere
def test_fp8_in_both_encodings(run):
    run(fp8_codes)


@needs_triton
@needs_amd_interpreter
def test_fp8_in_both_encodings_on_a_card_that_multiplies_fnuz():
    in_interpreter(fp8_codes, "gfx942")
