"""Rows on their way into MoRI and out of it, in plain torch and by the kernels."""

from itertools import product

import pytest
import torch

from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.mori.packing import FusedPacking, Packing
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.id_map import IdMap
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tag import Tag
from tests.kernels.offline import compile_instead_of_launching
from tests.mori.layers import small_buffers
from tests.ranks import interpreting, own_gpu, run_ranks
from tests.rigs import on_cpu

FUSED = [(interpreting, FusedPacking), pytest.param(own_gpu, FusedPacking, marks=pytest.mark.gpu)]
TOKENS = 11


def built(kind, device, wire=None, **fields):
    shape = {"hidden_size": 96, "expert_num": 10, "moe_k": 3, "max_tokens_per_rank": 16, "arch": "gfx950"}
    buffers, error_flags = small_buffers((4,), wire, device=device, **shape | fields), ErrorFlags(device, 10)
    return kind(buffers, error_flags), error_flags


def tag(device, layer=7, tokens_per_rank=16, version=3):
    return Tag(layer, tokens_per_rank, torch.tensor([version], dtype=torch.int32, device=device))


def some_tokens(packing, id_dtype=torch.int64, weight_dtype=torch.float32):
    """The routes are off a 16-byte boundary, as a chunk of a batch may be."""
    x, _, _, scale = (None if part is None else part[:TOKENS].clone() for part in packing.unpacked[:4])
    for part in (x,) if scale is None else (x, scale):
        part.view(torch.uint8).random_(0, 64)
    ids = torch.tensor([0] + [-7, -1, 0, 5, 6, 7, 8, 9, 1, 2, 3] * 3, dtype=id_dtype, device=x.device)[1:].view(-1, 3)
    return Rows(x, torch.rand(ids.numel() + 1, device=x.device).to(weight_dtype)[1:].view(-1, 3), ids, scale)


def carried(packing, tokens, tag):
    weights, labels, ids = (part[:TOKENS].clone() for part in packing.pack(tokens, tag))
    return Rows(tokens.x, weights, ids, labels, ids.new_full((1,), TOKENS))


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def there_and_back(start, kind):
    device = start()
    for wire, experts in zip((None, Quantization.FP8_BLOCK, Quantization.MXFP4), (10, 11, 10), strict=True):
        packing, error_flags = built(kind, device, wire, expert_num=experts)
        for dtypes in product((torch.int32, torch.int64), (torch.float32, torch.bfloat16)):
            arrived = carried(packing, tokens := some_tokens(packing, *dtypes), tag(device))
            assert torch.equal(arrived.ids, (tokens.ids + (tokens.ids > 7) * (experts == 10)).clamp(min=-1))
            packing.unpack(arrived, 12, tag(device), results := torch.ones(64, 96, device=device).bfloat16())
            x, weights, ids, scale, _ = packing.unpacked
            assert same_bits(x[:TOKENS], tokens.x) and (not wire or same_bits(scale[:TOKENS], tokens.scale))
            assert torch.equal(weights[:TOKENS], tokens.weights.float())
            assert torch.equal(ids[:TOKENS], tokens.ids.clamp(min=-1)) and ids[TOKENS:].eq(-1).all()
            assert results.eq(1).all() and not error_flags.take() and not error_flags.take_mismatch()


def rows_of_another_round(start, kind):
    device = start()
    packing, error_flags = built(kind, device)
    tokens, results = some_tokens(packing), torch.ones(64, 96, device=device).bfloat16()
    for other, words in [
        ({"layer": 0}, "in layer 7 and another in layer 0"),
        ({"tokens_per_rank": 2**20}, "room for 16 tokens a rank and another's for 1048576"),
        ({"version": 4}, "placement 3 and another's in placement 4"),
    ]:
        arrived = carried(packing, tokens, tag(device))
        arrived.scale[[4, 10]] = carried(packing, tokens, tag(device, **other)).scale[:2]
        packing.unpack(arrived, 9, tag(device), results)
        assert packing.unpacked.weights[:TOKENS].isnan().any(1).nonzero().flatten().tolist() == [4, 10]
        assert packing.unpacked.ids[4].tolist() == [0, -1, -1]
        assert results.isnan().sum(1).tolist() == [0] * 9 + [96] * 2 + [0] * 53  # past the bound, and live
        assert words in error_flags.take_mismatch() and not error_flags.take_mismatch()
    arrived.count.fill_(4)  # what an earlier round left is not looked at
    packing.unpack(arrived, 9, tag(device), results)
    assert results[0].sum().item() and not error_flags.take_mismatch()


def mapped_and_counted(start, kind):
    packing, _ = built(kind, device := start())
    tokens, table = some_tokens(packing), torch.arange(10, dtype=torch.int32, device=device).flip(0)
    id_map = IdMap(table, torch.zeros_like(table).long(), table.new_full((1,), 12), first_row=3)
    slots = torch.where(tokens.ids < 0, -1, 9 - tokens.ids)
    sent = carried(packing, tokens, tag(device)._replace(id_map=id_map))
    assert torch.equal(sent.ids, slots + (slots > 7))
    assert torch.equal(id_map.counts, tokens.ids[:9][tokens.ids[:9] >= 0].bincount(minlength=10))


@pytest.mark.parametrize(("start", "kind"), [(on_cpu, Packing), *FUSED])
@pytest.mark.parametrize("scenario", [there_and_back, rows_of_another_round, mapped_and_counted])
def test_rows_arrive_whole_or_else_as_nan_with_the_reason(scenario, start, kind):
    run_ranks(1, scenario, start, kind)


def wild_ids(start, kind):
    packing, error_flags = built(kind, device := start())
    tokens = some_tokens(packing)
    tokens.ids[:2] = torch.tensor([[10, 3, 9], [2**32 + 1, -(2**32) + 1, 0]])
    sent = carried(packing, tokens, tag(device))
    assert sent.ids[:2].tolist() == [[0, 3, 10], [0, -1, 0]]
    assert sent.weights.isnan().nonzero().tolist() == [[0, 0], [1, 0]]
    assert "past the last expert" in error_flags.take()


@pytest.mark.parametrize(("start", "kind"), FUSED)
def test_an_id_past_the_last_expert_is_reported_and_spoils_its_token(start, kind):
    run_ranks(1, wild_ids, start, kind)


def compiled_for(arch):
    kernels, device = compile_instead_of_launching(arch), torch.device("cpu")
    for wire in (None, Quantization.FP8_BLOCK):
        packing, _ = built(FusedPacking, device, wire, arch=arch, hidden_size=7168)
        packing.unpack(carried(packing, some_tokens(packing), tag(device)), 9, tag(device), torch.ones(9).bfloat16())
        assert "_load_dwordx4" in kernels[-1].asm["amdgcn"]  # the heap is uncached, so each load goes to memory
    assert all(".vgpr_spill_count: 0" in kernel.asm["amdgcn"] for kernel in kernels)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_kernels_compile_for_amd_cards_with_wide_loads_and_no_spills(arch):
    run_ranks(1, compiled_for, arch)
