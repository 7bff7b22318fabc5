"""The executor's contract, in Triton's interpreter and on a GPU."""

from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch

from rtp_llm_mori.formats import fp8
from rtp_llm_mori.kernels.gemm.heuristics import Tile
from rtp_llm_mori.spec.rows import Rows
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
    """More tiles than a group and than the grid, a last one of each width, and two M splits."""
    layer = Layer(device, "bf16", hidden_size=16, intermediate_size=64, expert_num=4, moe_k=1)
    ids = torch.tensor([0] * 1030 + [1] * 20 + [2] * 40 + [3] * 50, device=device)[torch.randperm(1140), None]
    x, weights, _ = layer.random.batch(len(ids))
    gate_up, down = (
        Tile(64, 64, 64, 4, 2, tail_sizes=4),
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
    """These sizes share a launch plan, which is written for the largest."""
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


def unsorted_rows(device, format):
    """One or two rows take no sort, and get the bits that they get among others."""
    layer = Layer(device, format, ep_size=22, bias=True, expert_num=66, moe_k=4, hidden_size=160)
    x, weights, _ = layer.random.batch(3)
    ids = torch.tensor([[65, 0, 65, 63], [63, 64 - 2**32, 1, 64], [0, 1, 62, -1]], device=device)
    among_others = layer(x, weights, ids, pairs=4)
    assert layer.error(among_others, x, weights, ids) < layer.limit
    for rows in (slice(0, 1), slice(0, 2), slice(1, 3), slice(2, 3)):
        assert torch.equal(layer(x[rows], weights[rows], ids[rows], pairs=4), among_others[rows])
    x, weights, ids = x[:2], weights[:2], ids[:2].clamp(min=-1)
    assert torch.equal(layer(x, weights, ids.int(), pairs=4), among_others[:2])
    assert layer(x, weights, ids, count=3).isnan().all() and "more rows" in layer.error_flags.take()
    ids[1, 0] = 2**32 + 63
    assert torch.equal(layer(x, weights, ids, count=1, pairs=4)[0], among_others[0]) and not layer.error_flags.take()
    out = layer(x, weights, ids, pairs=4)
    assert torch.equal(out[0], among_others[0]) and out[1].isnan().all() and "past the last" in layer.error_flags.take()


@anywhere
@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_a_token_or_two_without_a_sort(run, format):
    run(unsorted_rows, format)


def lone_pairs(device):
    layer = Layer(device, "bf16", ep_size=4, bias=True, expert_num=8, hidden_size=80, intermediate_size=64)
    x, weights, ids = layer.random.batch(60)
    ids[:4] = torch.tensor([[7, 0, 1], [6, 6, 0], [7, 99, 0], [0, 1, 2]])
    layer.executor.pin(50, dict.fromkeys(("gate_up", "down"), asdict(Tile(128, 64, 64, 4, 2))))
    direct = layer(x, weights, ids, count=55, pairs=50)
    with mock.patch("rtp_llm_mori.kernels.fused_moe.has_shortcuts", lambda *_: False):
        summed = layer(x, weights, ids, count=55, pairs=49)
    assert direct[2].isnan().all() and direct[55:].isnan().all()
    assert torch.equal(direct.nan_to_num(7), summed.nan_to_num(7))
    assert layer.error(direct[3:55], x[3:55], weights[3:55], ids[3:55]) < layer.limit
    assert layer(x, weights, ids, count=61, pairs=50).isnan().all()


@anywhere
def test_a_rows_only_local_pair_goes_straight_to_the_output_with_the_same_bits(run):
    run(lone_pairs)


def counting(device):
    layer = Layer(device, "bf16", ep_size=12, expert_num=48, hidden_size=16, intermediate_size=16)
    load, expected = torch.zeros(5, dtype=torch.int64, device=device), torch.zeros(4, dtype=torch.int64, device=device)
    real_rows = torch.zeros(1, dtype=torch.int32, device=device)
    assert layer.executor.count_into(load[1:4], real_rows)
    for rows, real, live in ((2, 2**31 - 1, 2), (2, 1, 2), (2, 0, 2), (50, 41, 50), (50, 2**31 - 1, 30), (50, 0, 50)):
        x, weights, ids = layer.random.batch(rows)
        ids[:2] = torch.tensor([[44, 47, 44], [46, 0, 45]])
        real_rows.fill_(real)
        layer(x, weights, ids, count=live)
        local = ids[: min(real, live)].flatten() - 44
        expected += local[local >= 0].bincount(minlength=4)
        assert load.tolist() == [0, *expected[:3].tolist(), 0]


@anywhere
def test_real_rows_are_counted_in_a_launch_that_is_made_anyway(run):
    run(counting)


def moved_experts(device, format):
    layer = Layer(device, format, bias=True, expert_num=2, moe_k=1, hidden_size=32, intermediate_size=32)
    x, weights, _ = layer.random.batch(4)
    ids = torch.tensor([[0], [1], [1], [0]], device=device)
    before = layer(x, weights, ids)
    for part in layer.executor.expert_tensors():
        part.copy_(torch.stack([part[1], part[0]]))
    assert torch.equal(layer(x, weights, 1 - ids), before)


@anywhere
@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_block", "fp8_channel"])
def test_packed_experts_can_be_swapped_in_place(run, format):
    run(moved_experts, format)


def large_float16(device):
    """Gate and up are `size`, and each down weight is `down`, so that an expert gives 32 * size^2 * down."""
    for dtype, size, down in ((torch.float16, 16, 16), (torch.float8_e4m3fn, 320, 2**-6)):

        def constant(weights, dtype=dtype, size=size, down=down):
            values = {"gate_up": size * torch.eye(32)[0].expand(1, 64, 32), "down": torch.full((1, 32, 32), down)}
            parts = {name: torch.ones_like(part) for name, part in weights.tensors().items()}
            return replace(weights, **parts | {name: part.to(device, dtype) for name, part in values.items()})

        shape = {"hidden_size": 32, "intermediate_size": 32, "expert_num": 1, "moe_k": 1, "activation_dtype": "float16"}
        layer = Layer(device, "fp16" if dtype == torch.float16 else "fp8_block", edit=constant, **shape)
        x, ids = torch.eye(1, 32, device=device).half(), torch.zeros(1, 1, dtype=torch.int32, device=device)
        weights, unweighted = torch.full((1, 1), 0.125, device=device), 32 * size**2 * down
        assert layer(x, weights, ids).float().unique().tolist() == [unweighted / 8]
        layer.executor.run(Rows(x, weights * 16, ids), wide := torch.empty(1, 32, device=device), 1)
        assert torch.allclose(wide, torch.tensor(2.0 * unweighted), rtol=1e-3)


@anywhere
def test_a_float16_answer_that_fits_is_not_lost_on_the_way(run):
    run(large_float16)
