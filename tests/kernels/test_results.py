"""The executor's contract, in Triton's interpreter and on a GPU."""

from dataclasses import asdict, replace

import pytest
import torch

from rtp_llm_mori.formats import fp8
from rtp_llm_mori.kernels.gemm.heuristics import Tile
from tests.kernels.layers import FORMATS, Layer, anywhere, in_interpreter, needs_triton
from tests.ranks import needs_amd_interpreter


def ragged(device, format, arch="cpu"):
    hidden, inner = (160, 96) if format == "mxfp4" else (139, 75)
    Layer(device, format, arch=arch, ep_size=2, bias=True, hidden_size=hidden, intermediate_size=inner).check(21)


@anywhere
@pytest.mark.parametrize("format", FORMATS)
def test_sizes_that_fit_no_tile_with_biases(run, format):
    run(ragged, format)


def amd_formats(device, arch):
    for format in ("mxfp4", "fp8_block"):
        ragged(device, format, arch)


@needs_triton
@needs_amd_interpreter
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_amd_layouts_and_tile_order(arch):
    in_interpreter(amd_formats, arch)


def activations(device):
    for activation in ("silu", "gelu", "gelu_tanh", "relu"):
        Layer(device, "fp16", activation=activation).check(4)
    Layer(device, "fp16", swiglu_limit=0.5).check(4)
    Layer(device, "fp16", activation="gpt_oss", swiglu_limit=1.0, swiglu_alpha=0.7).check(4)


@anywhere
def test_every_activation(run):
    run(activations)


def one_hot_expert(device):
    """More tiles than a group and than the grid, a last one of each width, and two bands."""
    layer = Layer(device, "bf16", hidden_size=16, intermediate_size=64, expert_num=4, moe_k=1)
    ids = torch.tensor([0] * 1030 + [1] * 20 + [3] * 50, device=device)[torch.randperm(1100), None]
    x, weights, _ = layer.random.batch(len(ids))
    gate_up, down = (
        Tile(64, 64, 64, 4, 2, tail_sizes=3),
        Tile(128, 64, 64, 4, 2, tail_sizes=2, m_splits=2, swap_ab=False),
    )
    layer.executor.pin(8, {"gate_up": asdict(gate_up), "down": asdict(down)})
    assert layer.error(layer(x, weights, ids, pairs=8), x, weights, ids) < layer.limit


@anywhere
def test_a_load_far_above_the_estimate(run):
    run(one_hot_expert)


def sorts(device):
    layer = Layer(device, "bf16", ep_size=2, expert_num=12, moe_k=5)
    for rows, live in ((25, 25), (26, 0), (200, 199), (400, 333), (3276, 3276), (3500, 2500)):
        ids = torch.randint(-1, 12, (rows, 5), device=device)
        plan, routes = layer.sorting(tensors := (ids, torch.tensor([live], dtype=torch.int32, device=device)))
        bins, sizes = routes.bins, [routes.bins, 2 * routes.bins, ids.numel(), ids.numel()]
        counts, _, sources, positions = plan.view(routes.buffer, plan(tensors))[: sum(sizes)].split(sizes)
        local, positions = ids[:live].flatten() - 6, positions[: live * 5].long()
        (ours,) = (local >= 0).nonzero(as_tuple=True)
        assert counts.tolist() == local[ours].bincount(minlength=bins).tolist()
        assert (positions[local < 0] == -1).all()
        assert positions[ours].sort().values.tolist() == list(range(len(ours)))
        assert sources[positions[ours]].tolist() == (ours // 5).tolist()
        assert (local[ours][positions[ours].argsort()].diff() >= 0).all()


@anywhere
def test_the_sort_in_one_segment_and_in_several(run):
    run(sorts)


def stale_rows(device, format):
    layer = Layer(device, format, ep_size=2)
    x, weights, ids = layer.random.batch(12)
    tight = layer(x[:7], weights[:7], ids[:7], pairs=10)
    weights[ids < layer.local.start] = torch.nan
    x[7:], weights[7:], ids[7:] = torch.nan, torch.nan, 99
    assert torch.equal(layer(x, weights, ids, count=7, pairs=10)[:7], tight)
    assert not tight[(ids[:7] < layer.local.start).all(1)].any()
    assert layer.error_flags.take() is None


@anywhere
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_stale_rows_and_foreign_slots_may_hold_anything(run, format):
    run(stale_rows, format)


def error_flags(device, format):
    layer = Layer(device, format)
    x, weights, ids = layer.random.batch(5)
    ids.clamp_(min=0)
    good = layer(x, weights, ids)
    assert layer(x, weights, ids, count=6).isnan().all() and "more rows" in layer.error_flags.take()
    ids[0, 1], weights[1, 2], x[2, 3] = 2**32 + 1, torch.nan, torch.nan
    out = layer(x, weights, ids)
    assert out[:3].isnan().all() and torch.equal(out[3:], good[3:]) and "past the last" in layer.error_flags.take()


@anywhere
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_a_bad_id_or_a_nan_spoils_its_own_row_and_a_bad_count_all(run, format):
    run(error_flags, format)


def one_bucket(device):
    """These sizes share a script, which is written for the largest."""
    layer = Layer(device, "fp8_block", ep_size=2)
    for rows in (18, 20, 17):
        layer.check(rows, pairs=30)


@anywhere
def test_batches_of_nearly_the_same_size(run):
    run(one_bucket)


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def any_inputs(device):
    layer = Layer(device, "bf16")
    x, weights, ids = layer.random.batch(8)
    weights = weights.bfloat16()
    first = layer(x, weights.float(), ids.int())
    assert torch.equal(layer(shifted(x), shifted(weights.float()), shifted(ids.int())), first)
    assert torch.equal(layer(x, weights, ids), first)


@anywhere
def test_inputs_of_any_dtype_and_alignment(run):
    run(any_inputs)


def quantised_rows(device, format):
    from rtp_llm_mori.kernels.quant_fp8 import quantize_fp8

    layer, block = Layer(device, format, hidden_size=200), 128 if format == "fp8_block" else None
    x, weights, ids = layer.random.batch(9)
    x[0], x[1] = 0, x[1] * 1e-30
    codes, scale = quantize_fp8(x, block, layer.case.fp8_dtype)
    assert torch.allclose(scale, fp8.quantize_fp8(x, block or 200, codes.dtype)[1], rtol=1e-6, atol=0)
    half_a_step = x.float().abs() / 15.9 + scale.amax(1, keepdim=True) * 2**-9
    assert ((fp8.dequantize_fp8(codes, scale) - x).abs() <= half_a_step).all()
    assert torch.equal(layer(codes, weights, ids, scale), layer(x, weights, ids))


@anywhere
@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel"])
def test_rows_may_arrive_quantised(run, format):
    run(quantised_rows, format)


def as_fnuz(weights):
    gate_up, gate_up_scale = fp8.to_fnuz(weights.gate_up, weights.gate_up_scale)
    down, down_scale = fp8.to_fnuz(weights.down, weights.down_scale)
    return replace(weights, gate_up=gate_up, gate_up_scale=gate_up_scale, down=down, down_scale=down_scale)


def fnuz_weights(device):
    Layer(device, "fp8_block", edit=as_fnuz, hidden_size=384, intermediate_size=256, expert_num=3).check(3)


@anywhere
def test_fnuz_weights_in_several_blocks(run):
    run(fnuz_weights)
