"""The map's kernels against their plain twins, the choice among replicas, and graphs."""

import random
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import ErrorFlags, FusedMoeFactory, LayerSpec, MoeConfig
from rtp_llm_mori.balancing.planner import Topology, plan
from rtp_llm_mori.balancing.replicas import Replicas, imbalance
from rtp_llm_mori.balancing.sampling import draw_ids
from rtp_llm_mori.formats import BF16
from rtp_llm_mori.layer.expert_map import ExpertMap, RealRows
from rtp_llm_mori.spec.layer_spec import probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.plan import make_plan
from tests.balancing.moves import move_at_random
from tests.ranks import interpreting, own_gpu, run_ranks
from tests.reference import activation_dtype, random_batch, random_weights, reference, row_error, shard, tolerance

CPU = torch.device("cpu")
EXPERTS, RANKS, MOE_K = 60, 6, 3
PLANNED = np.random.default_rng(0).lognormal(size=EXPERTS)
DRIFTED = PLANNED * np.random.default_rng(1).lognormal(0, 0.5, EXPERTS)
anywhere = pytest.mark.parametrize("start", [interpreting, pytest.param(own_gpu, marks=pytest.mark.gpu)])


def expert_map(device, spares, shared=False, error_flags=None):
    replicas = Replicas(plan(PLANNED, Topology(EXPERTS, spares, (RANKS,))), RANKS)
    config = MoeConfig(expert_num=EXPERTS, moe_k=MOE_K + shared, redundant_expert=spares, partial_sums=True)
    case = LayerSpec(config, probe(device), Placement(EXPERTS + spares + RANKS * shared, RANKS), BF16, torch.bfloat16)
    return ExpertMap(case, replicas, RealRows(device), error_flags or ErrorFlags(device, EXPERTS))


def on_kernels(device, spares, shared, error_flags):
    """A map that takes a GPU's kernels even on the CPU."""
    from rtp_llm_mori.kernels.expert_map import MapIds
    from rtp_llm_mori.kernels.spread import Spread

    mapper = expert_map(device, spares, shared, error_flags)
    if device == CPU:
        mapper._map = MapIds(mapper.id_map, MOE_K, mapper.shared_slots, torch.bfloat16, error_flags.flags)
        mapper._spread = Spread(mapper._spare_tables, mapper.counts, MOE_K + shared)
    return mapper


def slots_of(mapper, ids, tokens_elsewhere=None):
    step = make_plan((len(ids), *[tokens_elsewhere or len(ids)] * (RANKS - 1)), 4096)
    return mapper(step, torch.ones(ids.shape, device=ids.device), ids)[1]


def test_a_small_batch_stays_at_home_and_a_large_one_levels_the_ranks():
    mapper, ids = expert_map(CPU, 13), torch.from_numpy(draw_ids(DRIFTED, 4096, MOE_K))
    replicas = mapper.replicas
    assert (slots_of(mapper, ids[:16]).numpy() == replicas.homes[ids[:16]]).all()
    slots = slots_of(mapper, ids)
    assert (replicas.experts[slots] == ids.numpy()).all() and torch.equal(slots, slots_of(mapper, ids))
    at_home, chosen = (np.bincount(replicas.ranks[each].ravel()) * 1.0 for each in (replicas.homes[ids], slots))
    assert imbalance(at_home) > 1.15 and imbalance(chosen) < 1.04


def test_padding_has_no_say_in_where_real_tokens_go():
    """In partial sums the ranks must choose alike, and their padding may differ."""
    mapper, ids = expert_map(CPU, 13), torch.from_numpy(draw_ids(DRIFTED, 4096, MOE_K))
    mapper.real_rows.set(3000)
    other = torch.cat([ids[:3000], torch.zeros_like(ids[3000:])])
    assert torch.equal(slots_of(mapper, ids)[:3000], slots_of(mapper, other)[:3000])


def like_the_twin(start):
    device = start()
    error_flags, drawn = ErrorFlags(device, EXPERTS), torch.from_numpy(draw_ids(DRIFTED, 700, MOE_K))
    drawn[::7, 1] = -3
    for spares, shared in ((13, False), (1, True)):
        twin, mapper = expert_map(CPU, spares, shared), on_kernels(device, spares, shared, error_flags)
        for tokens, (id_dtype, dtype) in product(
            (20, 699), [(torch.int32, torch.float32), (torch.int64, torch.bfloat16)]
        ):
            inputs = (torch.rand(700, MOE_K).to(dtype), drawn.to(id_dtype), *[torch.rand(700).to(dtype)] * shared)
            step, routes = make_plan((tokens,) * RANKS, 4096), []
            for each in (twin, mapper):
                each.real_rows.set(tokens)
                # Off a 16-byte boundary, as a slice of a batch may be.
                given = [part.to(each.counts.device)[1 : 1 + tokens] for part in inputs]
                routes.append([part.cpu() for part in each(step, *given, first_row=2)])
            (expected_weights, expected), (weights, slots) = routes
            assert slots.dtype == torch.int32 and torch.equal(weights, expected_weights)
            assert (slots != expected).sum() <= 1  # a share may round the other way
            assert torch.equal(mapper.counts.cpu(), twin.counts)
    assert error_flags.take() is None

    wild = torch.tensor([[EXPERTS, 3, 4], [2**32 + 1, -(2**32) + 1, 4]], device=device)
    weights, slots = mapper(make_plan((2,), 4096), torch.ones(2, 3, device=device), wild)
    assert weights.isnan().tolist() == [[True, False, False, False]] * 2 and slots[1, :2].tolist() == [0, -1]
    assert "past the last expert" in error_flags.take()


@anywhere
def test_the_kernels_map_count_and_choose_as_the_twin_does(start):
    run_ranks(1, like_the_twin, start)


def compiled_for(target):
    import triton
    from triton.backends.compiler import GPUTarget

    from rtp_llm_mori.kernels import expert_map, spread

    pointers = "*i64 *bf16 *bf16 *i32 *fp32 *i32 *i64 *i32 i32 *i32 *i32 i32 i32"
    tables = (8, 8), (384, 512), (1000, 0)
    for kernel, types, constants in (
        *((expert_map.map_ids, pointers, (*table, 8, 9, target[2], target[0] == "cuda")) for table in tables),
        (spread.level_ranks, "*i64 *i64 *fp32 fp32 *i32 *i32 *i32 *i32 *i32", (8, 36, 32, 32, 8, 64, 32)),
        (spread.pick_replicas, "*i32 *fp32 *i32 *i32 *i32 i32", (8, spread.GOLDEN, spread.PLACES, 256)),
    ):
        signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
        named = dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, named)
        assert triton.compile(source, GPUTarget(*target), {"num_warps": 1}).kernel


@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64), ("hip", "gfx950", 64)], ids=str)
def test_the_kernels_compile(target):
    run_ranks(1, compiled_for, target)


def counted_by_the_executor(start):
    """In partial sums each rank's executor counts its own experts, but for a batch of several chunks."""
    device = start()
    config = MoeConfig(hidden_size=64, intermediate_size=64, expert_num=5, moe_k=2, max_tokens_per_rank=4)
    with FusedMoeFactory(config.replace(partial_sums=True, executor="triton")) as factory:
        moe, expected = factory.create(shard(random_weights(config, "bf16"), factory.local_experts, device)), 0
        assert moe.expert_map.is_skipped
        for tokens, real in ((4, 3), (7, 5), (2, None)):
            batch = random_batch(config, tokens, torch.bfloat16)
            with factory.step(tokens, real_tokens=real):
                out = moe(*(part.to(device) for part in batch)).float().cpu()
            dist.all_reduce(out)
            assert row_error(out, reference(config, random_weights(config, "bf16"), *batch)) < tolerance("bf16")
            expected += batch[2][:real][batch[2][:real] >= 0].bincount(minlength=5)
        assert torch.equal(factory.expert_load()[0], expected)
        with pytest.raises(ValueError, match="set rebalance_steps"):
            factory.rebalance()


@anywhere
def test_an_executor_counts_where_nothing_travels(start):
    run_ranks(2, counted_by_the_executor, start)


def replayed_after_moves(format, fields):
    device, draw, tokens = own_gpu(), random.Random(0), 256
    config = MoeConfig(hidden_size=256, intermediate_size=256, expert_num=8, moe_k=2, rebalance_steps=2, **fields)
    weights = random_weights(config, format)
    batch = random_batch(config, tokens, activation_dtype(format), 0 if config.partial_sums else dist.get_rank())
    batch[2][:, 0] %= 2  # so that rank 0 is the busier
    expected, static = reference(config, weights, *batch), [part.to(device) for part in batch]
    with FusedMoeFactory(config) as factory:
        moe, graph = factory.create(shard(weights, factory.local_experts, device)), torch.cuda.CUDAGraph()
        with factory.step(counts=[tokens] * 2, warmup=True):
            moe(*static)
            with torch.cuda.graph(graph):
                out = moe(*static)
        for step in range(5):
            if step >= 3:
                move_at_random(factory, moe, draw)
            with factory.step(counts=[tokens] * 2, real_tokens=200):
                out.fill_(torch.nan)
                graph.replay()
            result = out.float().cpu()
            if config.partial_sums:
                dist.all_reduce(result)
            assert row_error(result, expected) < tolerance(format), f"step {step}"
            assert step != 2 or config.redundant_expert or int(moe.expert_map.version) == 1, "none moved by itself"
        pairs = (batch[2][:200] >= 0).sum()
        dist.all_reduce(pairs)
        assert factory.expert_load().sum() == 5 * pairs // (2 if config.partial_sums else 1)
        del graph


@pytest.mark.gpu(2)
@pytest.mark.parametrize(
    ("format", "fields"),
    [("fp8_block", {}), ("mxfp4", {"redundant_expert": 3}), ("bf16", {"redundant_expert": 2, "partial_sums": True})],
)
def test_a_graph_captured_before_a_move_is_right_after_it(format, fields):
    run_ranks(2, replayed_after_moves, format, fields)
