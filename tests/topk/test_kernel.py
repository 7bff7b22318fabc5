"""The gate's kernel against its plain twin: interpreted on the CPU, run on a GPU, and compiled for every card."""

from unittest import mock

import pytest
import torch

from rtp_llm_mori import TopK
from rtp_llm_mori.layer import topk
from rtp_llm_mori.spec.id_map import IdMap
from tests.kernels.offline import compile_instead_of_launching
from tests.ranks import interpreting, own_gpu, run_ranks

BIASED = {"renormalize": True, "scale": 2.5, "bias": True}
GATES = {
    "DeepSeek-V3": (256, 8, BIASED | {"scoring": "sigmoid", "groups": 8, "kept_groups": 4}),
    "DeepSeek-V2": (160, 6, {"groups": 8, "kept_groups": 3, "scale": 16.0}),
    "DeepSeek-V4": (256, 6, BIASED | {"scoring": "sqrt_softplus"}),
    "Kimi-K2": (384, 8, BIASED | {"scoring": "sigmoid"}),
    "Qwen3": (128, 8, {"renormalize": True}),
    "gpt-oss": (32, 4, {"renormalize": True}),
    "odd groups": (15, 5, {"groups": 5, "kept_groups": 2, "bias": True}),
    "every expert": (3, 3, {"scoring": "sigmoid"}),
}


def gate(name, device):
    experts, moe_k, options = GATES[name]
    bias = torch.randn(experts, generator=torch.Generator().manual_seed(1)) / 8 - 0.5
    return TopK(experts, moe_k, **options | {"bias": bias.to(device) if "bias" in options else None})


def fused(gate, logits, id_map=None, shared_slots=None, shared_weights=None):
    routes = topk._fused(gate.rule, gate.bias, logits, id_map, shared_slots, shared_weights)
    return tuple(part.cpu() for part in routes)


def distinct_logits(tokens, experts, dtype):
    """No two of a token's are equal, even in bfloat16."""
    random = torch.Generator().manual_seed(experts)
    values = torch.arange(0x3F00, 0x40C0, dtype=torch.int16).view(torch.bfloat16)
    values = torch.cat([values, -values]).float()
    logits = values[torch.rand(tokens, len(values), generator=random).argsort()[:, :experts]]
    return (logits + torch.rand(logits.shape, generator=random) * 1e-3 * (dtype == torch.float32)).to(dtype)


def like_the_twin(start):
    device = start()
    tokens = 200 if device.type == "cuda" else 3
    for name in GATES:
        for dtype in (torch.float32, torch.bfloat16, *[torch.float16] * (name == "Qwen3")):
            ours, twin = gate(name, device), gate(name, "cpu")
            logits = distinct_logits(tokens, twin.rule.expert_num + 1, dtype)
            weights, ids = fused(ours, logits.to(device)[:, 1:])
            right_weights, right_ids = twin(logits[:, 1:])
            assert torch.equal(ids, right_ids), name
            torch.testing.assert_close(weights, right_weights, rtol=1e-5, atol=0)


def ties_and_nan(start):
    device = start()
    for name in ("DeepSeek-V3", "DeepSeek-V2", "DeepSeek-V4", "Qwen3", "odd groups"):
        for dtype in (torch.float32, torch.bfloat16):
            ours = gate(name, device)
            experts, moe_k = ours.rule[:2]
            if ours.bias is not None:
                ours.bias.zero_()
            clean = distinct_logits(7, experts, dtype).to(device)
            logits = clean.clone()
            logits[0], logits[1], logits[2], logits[3] = 0, torch.nan, -torch.inf, torch.inf
            logits[4, -1], logits[5, 1] = torch.nan, -torch.nan
            weights, ids = fused(ours, logits)
            assert all(len(set(row) & set(range(experts))) == moe_k for row in ids.tolist()), name
            assert ids[0].tolist() == list(range(moe_k)) and weights[[1, 4, 5]].isnan().any(1).all(), name
            alone = fused(ours, clean[6:])
            assert torch.equal(weights[6:], alone[0]) and torch.equal(ids[6:], alone[1])


def mapped_counted_and_shared(start):
    device, logits, outcomes = start(), distinct_logits(5, 256, torch.float32), []
    for place, route in ((device, topk._fused), ("cpu", topk._plain)):
        ours, table = gate("DeepSeek-V3", place), torch.arange(256, dtype=torch.int32).flip(0)
        tensors = (table, torch.ones(256, dtype=torch.int64), torch.tensor([4], dtype=torch.int32))
        id_map, slots = IdMap(*(it.to(place) for it in tensors), 1), torch.tensor([300, 301]).int().to(place)
        for shared in ((None, None), (slots, None), (slots, torch.arange(5.0).bfloat16().to(place))):
            outcomes.append([it.cpu() for it in route(ours.rule, ours.bias, logits.to(place), id_map, *shared)])
        outcomes.append([id_map.counts.cpu()])
    torch.testing.assert_close(outcomes[:4], outcomes[4:], rtol=1e-5, atol=0)
    (_, slots), (ones, with_shared), (given, _), (counts,) = outcomes[:4]
    ids = ours(logits)[1]
    assert torch.equal(slots, 255 - ids) and torch.equal(counts, 1 + 3 * ids[:3].flatten().bincount(minlength=256))
    assert with_shared[:, 8].tolist() == [300, 301, 300, 301, 300]
    assert ones[:, 8].tolist() == [1] * 5 and given[:, 8].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("start", [interpreting, pytest.param(own_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scenario", [like_the_twin, ties_and_nan, mapped_counted_and_shared])
def test_the_kernel_chooses_as_the_twin_does_and_no_token_harms_another(scenario, start):
    run_ranks(1, scenario, start)


def replayed():
    device = own_gpu()
    ours, logits, graph = gate("DeepSeek-V3", device), torch.zeros(9, 256, device=device), torch.cuda.CUDAGraph()
    ours(logits)
    with torch.cuda.graph(graph):
        _, ids = ours(logits * 2)
    logits.copy_(fresh := distinct_logits(9, 256, torch.float32))
    graph.replay()
    assert torch.equal(ids.cpu(), gate("DeepSeek-V3", "cpu")(fresh * 2)[1])
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(logits * 2)[1], ids)


@pytest.mark.gpu
def test_it_is_captured_and_compiled_on_a_gpu():
    run_ranks(1, replayed)


def compiled_for(arch):
    kernels = compile_instead_of_launching(arch)
    id_map = IdMap(torch.zeros(256).int(), torch.zeros(256).long(), torch.zeros(1).int())
    with mock.patch("rtp_llm_mori.kernels.topk.probe", return_value=mock.Mock(arch=arch)):
        fused(gate("DeepSeek-V3", "cpu"), torch.zeros(1, 256), id_map, id_map.real_rows, torch.zeros(1))
        for name in ("Qwen3", "DeepSeek-V2", "DeepSeek-V4"):
            fused(gate(name, "cpu"), torch.zeros(1, GATES[name][0]).bfloat16())
    for kernel in kernels:
        assert kernel.metadata.num_warps == 1 and not kernel.metadata.shared
        assert "redux.sync" in kernel.asm["ptx"] if arch == "sm_90" else ".vgpr_spill_count: 0" in kernel.asm["amdgcn"]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm_90"])
def test_it_compiles_to_one_warp_that_keeps_its_experts_in_place(arch):
    run_ranks(1, compiled_for, arch)
