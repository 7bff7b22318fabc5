"""INT4 and NVFP4, and the activations that came with their models, through the Triton executor."""

from dataclasses import replace

import pytest
import torch

from rtp_llm_mori.formats import INT4_FORMATS
from rtp_llm_mori.kernels.gemm.heuristics import Tile
from rtp_llm_mori.kernels.runtime.arch import Decode
from tests.amd.running import on_amd, on_both
from tests.kernels.layers import Layer, anywhere, in_interpreter, needs_triton
from tests.kernels.test_codes import INNER, read_back
from tests.ranks import needs_amd_interpreter
from tests.reference import dense

INT4 = [format.name for format in INT4_FORMATS.values()]
# On Hopper the first goes through mma.sync and the second through wgmma.
TILES = (Tile(32, 64, 128, 2, 2), Tile(128, 128, 128, 4, 2))


def every_scale(weights):
    """NVFP4: every finite byte. INT4: both signs, and every zero point, with rows over 20 octaves."""
    scale = weights.down_scale
    index = torch.arange(scale.numel(), device=scale.device).view(scale.shape)
    if scale.dtype == torch.float8_e4m3fn:
        scale = (index * 3 + index // 256).byte().view(scale.dtype).float().nan_to_num(0).to(scale.dtype)
        return replace(weights, down_scale=scale, down_global_scale=torch.full_like(weights.down_global_scale, 0.25))
    scale = scale * (index % 7 - 2).sign() * 2.0 ** (index // scale.shape[2] % 20 - 5)
    zero = None if weights.down_zero is None else (index * 5 % 16).byte()
    return replace(weights, down_scale=scale, down_zero=zero)


def codes(device, decode=None, arch="cpu", formats=("nvfp4", *INT4)):
    shape = {"hidden_size": 128, "intermediate_size": INNER, "expert_num": 1, "moe_k": 1}
    for format in formats:
        for dtype in ("bfloat16", "float16")[: 1 + (format in ("int4", "int4_g128_zp"))]:
            layer = Layer(device, format, arch=arch, decode=decode, edit=every_scale, activation_dtype=dtype, **shape)
            exact, ones = dense(layer.weights, "down", 0), torch.eye(INNER, device=device, dtype=layer.case.dtype)
            for tile in TILES[: 2 if device.type == "cuda" else 1]:
                out = read_back(layer, tile, ones)
                assert torch.equal(out, exact.to(ones.dtype).double()), f"{format} in {dtype} with {tile}"


@anywhere
@pytest.mark.parametrize("decode", [Decode.BF16, Decode.FP8])
def test_every_code_and_scale_is_rounded_once_at_most(run, decode):
    run(codes, decode)


@needs_triton
@needs_amd_interpreter
def test_every_code_and_scale_through_fnuz():
    in_interpreter(codes, Decode.FP8, "gfx942", ("nvfp4", "int4", "int4_g64_zp"))


class TestOnAmd:
    pytestmark = on_both

    def test_every_code_and_scale(self, arch):
        on_amd(arch, codes, None, arch, ("nvfp4", "int4", "int4_g64", "int4_g128_zp"))


def ragged_layers(device, decode):
    """Sizes that fill no panel and no group."""
    shape = {"hidden_size": 208, "intermediate_size": 80, "expert_num": 3, "moe_k": 2}
    for format in ("nvfp4", "int4_zp", "int4_g128"):
        layer = Layer(device, format, decode=decode, bias=True, **shape)
        for tokens in (3, 40) if device.type == "cpu" else (1, 3, 40, 300):
            layer.check(tokens)


@anywhere
@pytest.mark.parametrize("decode", [Decode.BF16, Decode.FP8])
def test_whole_layers_of_ragged_sizes(run, decode):
    run(ragged_layers, decode)


def activations(device):
    for format, fields in [
        ("fp16", {"activation": "silu_then_clamp", "swiglu_limit": 0.5}),
        ("fp16", {"activation": "situ", "situ_beta": 0.7}),
        ("fp16", {"activation": "situ", "situ_linear_beta": 0}),
        ("fp16", {"activation": "relu2", "swiglu_limit": 1.5}),
        *((format, {"activation": "relu2"}) for format in ("mxfp4", "nvfp4", "int4", "fp8_block", "fp8_channel")),
    ]:
        layer = Layer(device, format, bias=True, intermediate_size=288, expert_num=2, moe_k=2, **fields)
        for tokens in (6,) if device.type == "cpu" else (2, 400):
            layer.check(tokens)


@anywhere
def test_soft_caps_late_clamps_and_experts_without_a_gate(run):
    run(activations)
