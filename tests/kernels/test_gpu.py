"""What only a GPU can show: real shapes, races, large offsets, graphs and compilation."""

from dataclasses import asdict

import pytest
import torch

from rtp_llm_mori import ExpertWeights, FusedMoeFactory
from rtp_llm_mori.measure.reference import row_errors
from rtp_llm_mori.spec.rows import Rows
from tests.kernels.layers import FORMATS, Layer
from tests.kernels.offline import default_tiles

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
MODELS = {
    "deepseek-v3": {"hidden_size": 7168, "intermediate_size": 2048, "expert_num": 256, "moe_k": 8, "ep_size": 8},
    "qwen3.5-397b": {"hidden_size": 4096, "intermediate_size": 1024, "expert_num": 512, "moe_k": 10, "ep_size": 8},
    "qwen3-30b": {"hidden_size": 2048, "intermediate_size": 768, "expert_num": 128, "moe_k": 8, "ep_size": 2},
    "gpt-oss-120b": {"hidden_size": 2880, "intermediate_size": 2880, "expert_num": 128, "moe_k": 4, "ep_size": 8},
}


@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_block", "fp8_channel"])
@pytest.mark.parametrize("model", MODELS)
def test_real_shapes_are_right_and_the_same_every_time(model, format):
    extras = {"bias": True, "activation": "gpt_oss"} if model == "gpt-oss-120b" else {}
    layer = Layer(GPU, format, **MODELS[model], **extras)
    batch = layer.random.batch(8192)
    expected = layer.random.output(*batch, experts=layer.local)
    for rows in (8, 40, 128, 500, 1024, 3000, 8192):
        first, *repeats = (layer(*(part[:rows] for part in batch)) for _ in range(10))
        assert row_errors(first, expected[:rows]).max() < layer.limit, rows
        assert all(torch.equal(first, repeat) for repeat in repeats), rows


@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_block"])
@pytest.mark.parametrize("inner", [64, 768])
def test_a_kernel_that_starts_early_reads_nothing_of_the_call_before(inner, format, monkeypatch):
    """Two batches take turns in the same scratch. Their results are those of kernels that wait for each other."""
    early, late = (Layer(GPU, format, **MODELS["qwen3-30b"] | {"intermediate_size": inner}) for _ in range(2))
    for rows, pairs in ((2, 16), (32, 128), (256, 1024), (2048, 8192), (2048, 64)):
        batches = [early.random.batch(rows, seed) for seed in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr("rtp_llm_mori.kernels.fused_moe.has_handoff", lambda *_: False)
            expected = [late(*batch, pairs=pairs) for batch in batches]
        assert late.error(expected[1], *batches[1]) < late.limit, (rows, pairs)
        outs = [early(*batch, pairs=pairs) for batch in batches * 50]
        assert all(map(torch.equal, outs, expected * 50)), (rows, pairs)


@pytest.mark.parametrize("format", FORMATS)
def test_every_default_tile_on_sizes_that_fit_none(format):
    hidden, inner = (352, 160) if format == "mxfp4" else (331, 150)
    layer = Layer(GPU, format, ep_size=2, bias=True, hidden_size=hidden, intermediate_size=inner)
    for knob, problem in layer.executor.problems.items():
        for tile in default_tiles(problem):
            layer.executor.pin(100, {knob: asdict(tile)})
            layer.check(350, pairs=100)


@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_block"])
def test_offsets_past_4_gib_of_weights(format):
    experts = {"bf16": 80, "fp8_block": 160, "mxfp4": 320}[format]
    layer = Layer(GPU, format, hidden_size=7168, intermediate_size=2048, expert_num=experts, moe_k=2)
    assert layer.weights.gate_up.nbytes > 2**32
    x, weights, ids = layer.random.batch(300)
    ids[:] = torch.tensor([0, experts - 1])
    for pairs in (1, 1000 * experts):
        assert layer.error(layer(x, weights, ids, pairs=pairs), x, weights, ids) < layer.limit


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_offsets_past_2_to_the_31_in_tokens_and_scratch(format):
    layer = Layer(GPU, format, hidden_size=7168, expert_num=2, moe_k=2)
    x, weights, ids = layer.random.batch(100)
    ids.clamp_(min=0)
    out = layer(*(part.repeat(3100, 1) for part in (x, weights, ids)))
    assert out.numel() > 2**31
    assert layer.error(out[-100:], x, weights, ids) < layer.limit and torch.equal(out[-100:], out[:100])


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_replays_with_other_ids_and_counts(format):
    layer = Layer(GPU, format, ep_size=2, hidden_size=512, intermediate_size=256, expert_num=16)
    static, count = layer.random.batch(64), torch.tensor([64], dtype=torch.int32, device=GPU)
    out, graph = layer(*static, count=64, pairs=96), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):  # back to back, so that one call's kernels overlap the next one's in the same scratch
            layer.executor.run(Rows(*static, count=count), out, 96)
    for seed, live in enumerate((64, 3, 0, 41) * 5):
        for part, new in zip(static, layer.random.batch(64, seed), strict=True):
            part.copy_(new)
        count.fill_(live)
        graph.replay()
        assert layer.error(out[:live], *(part[:live] for part in static)) < layer.limit


def test_no_batch_compiles_after_warmup_and_the_layer_compiles_whole(monkeypatch):
    import triton

    layer = Layer(GPU, "bf16", hidden_size=256, expert_num=8, max_tokens_per_rank=600, executor="triton")
    with FusedMoeFactory(layer.config) as factory:
        moe = factory.create(ExpertWeights(**layer.weights.tensors()))
        factory.warmup()
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: pytest.fail(f"{fn.name} was cold"))
            for tokens in (*range(1, 50), 171, 600, 683, 1500):
                batch = layer.random.batch(tokens)
                assert layer.error(moe(*batch), *batch) < layer.limit
        assert torch.equal(torch.compile(moe, fullgraph=True)(*batch), moe(*batch))


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_scratch_stays_within_its_formula(format):
    layer = Layer(GPU, format, hidden_size=2048, intermediate_size=768, expert_num=8, max_tokens_per_rank=2048)
    batch = layer.random.batch(layer.case.max_rows)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = layer(*batch)
    used, promised = torch.cuda.max_memory_allocated() - before - out.nbytes, layer.executor.scratch_bytes(layer.case)
    assert promised / 2 < used <= promised + 2**22  # the allocator rounds up
