"""One suite for every router and executor, on CPU ranks and on real cards."""

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from tests.ranks import run_ranks
from tests.reference import activation_dtype, random_batch, random_weights, reference, row_error, shard
from tests.rigs import every_rig

BATCHES = {
    "even": [5] * 8,
    "uneven": [9, 1, 0, 4, 17, 2, 8, 3],
    "only the last is busy": [0] * 7 + [6],
    "far above the chunk": [70, 0, 33, 1, 0, 0, 2, 0],
    "all idle": [0] * 8,
}


def my_count(counts):
    return counts[-dist.get_world_size() :][dist.get_rank()]


def affordable(rig, **fields):
    """The interpreter pays for every tile, so it gets few and narrow experts."""
    small = {"hidden_size": 128, "intermediate_size": 128, "expert_num": 5}
    return rig.config(**(small if rig.is_slow else {}) | fields)


def check(config, weights, batch, out, limit):
    assert out.dtype == batch[0].dtype
    assert row_error(out.cpu(), reference(config, weights, *(part.cpu() for part in batch))) < limit


def any_batches(rig):
    device, config = rig.start(), rig.config(max_tokens_per_rank=8)
    weights = [random_weights(config, seed=seed) for seed in range(2)]
    with FusedMoeFactory(config) as factory:
        layers = [factory.create(shard(each, factory.local_experts, device)) for each in weights]
        calls = []
        for seed, counts in enumerate(BATCHES.values()):
            tokens, size = my_count(counts), dist.get_world_size()
            batch = random_batch(config, tokens, seed=seed * 8 + dist.get_rank(), device=device)
            calls.append((weights[0], batch, layers[0](*batch)))
            for step in (factory.step(tokens), factory.step(counts=counts[-size:])):
                with step:
                    calls += [(each, batch, layer(*batch)) for each, layer in zip(weights, layers, strict=True)]
    # Only now, so that an output which is a view of a reused buffer shows.
    for call in calls:
        check(config, *call, rig.tolerance("bf16"))


@every_rig()
def test_uneven_idle_and_long_batches_are_right_in_and_out_of_steps(rig, size):
    run_ranks(size, any_batches, rig)


def every_format(rig):
    device, config = rig.start(), affordable(rig, max_tokens_per_rank=16)
    tokens = (3 if rig.is_slow else 20) - dist.get_rank()
    with FusedMoeFactory(config) as factory:
        for format in rig.formats:
            weights = random_weights(config, format)
            moe = factory.create(shard(weights, factory.local_experts, device))
            batch = random_batch(config, tokens, activation_dtype(format), dist.get_rank(), device)
            check(config, weights, batch, moe(*batch), rig.tolerance(format))


@every_rig(sizes=(1, 2, 4), slow=True)
def test_one_factory_serves_layers_of_every_format(rig, size):
    run_ranks(size, every_format, rig)


def one_call(rig, fields, limit):
    device, config = rig.start(), affordable(rig, **fields)
    weights, group = random_weights(config), dist.get_rank() // config.tp_size
    with FusedMoeFactory(config) as factory:
        moe = factory.create(shard(weights, factory.local_experts, device))
        for counts in ([11, 0, 4, 1], [1, 1, 1, 1], [0, 0, 0, 0]):
            batch = random_batch(config, counts[group % 4], seed=group, device=device)
            check(config, weights, batch, moe(*batch), max(limit, rig.tolerance("bf16")))


def in_chunks(rig):
    device, config = rig.start(), affordable(rig)
    weights, limit = random_weights(config), rig.tolerance("bf16")
    batch = random_batch(config, my_count([11, 4]), seed=dist.get_rank(), device=device)
    outputs = []
    for chunk in (256, 7) if rig.is_slow else (256, 7, 1):  # the largest first, since MoRI's heap cannot grow
        with FusedMoeFactory(config.replace(max_tokens_per_rank=chunk)) as factory:
            outputs.append(factory.create(shard(weights, factory.local_experts, device))(*batch))
    whole, *chunked = outputs
    check(config, weights, batch, whole, limit)
    for out in chunked:
        assert row_error(out, whole.double()) < limit / (4 if rig.exact else 2)


@every_rig(sizes=(2,), slow=True)
def test_the_result_does_not_depend_on_the_chunk_size(rig, size):
    run_ranks(size, in_chunks, rig)


@every_rig(sizes=(4,))
def test_ranks_may_outnumber_experts(rig, size):
    run_ranks(size, one_call, rig, {"expert_num": 3, "moe_k": 2, "max_tokens_per_rank": 8}, 0)


@every_rig(sizes=(2, 4))
def test_a_tensor_parallel_group_gets_the_whole_sum_once(rig, size):
    run_ranks(size, one_call, rig, {"tp_size": 2, "max_tokens_per_rank": 4}, 0)


@every_rig(sizes=(2,), slow=True)
@pytest.mark.parametrize(("wire_format", "limit"), [("fp8", 0.1), ("mxfp4", 0.35)])
def test_quantised_tokens_arrive_intact(rig, size, wire_format, limit):
    run_ranks(size, one_call, rig, {"wire_format": wire_format, "max_tokens_per_rank": 8}, limit)


def hostile_neighbours(rig):
    device, config = rig.start(), rig.config(max_tokens_per_rank=8)
    with FusedMoeFactory(config) as factory:
        for format in rig.formats:
            moe = factory.create(shard(random_weights(config, format), factory.local_experts, device))
            x, weights, ids = random_batch(config, 12, activation_dtype(format), dist.get_rank(), device)
            ids[:2, 0] = 1
            clean = moe(x, weights, ids)

            x[0, 3], x[1, 5], weights[ids < 0] = torch.nan, torch.inf, torch.nan
            strided = [part.T.contiguous().T for part in (x, weights, ids.int())]
            out = moe(*strided)

            if rig.exact:
                assert torch.equal(out[2:], clean[2:])
                assert not out[:2].isfinite().all(1).any()
            else:
                assert row_error(out[2:], clean[2:].double()) < rig.tolerance(format) / 2
            for given, original in zip(strided, (x, weights, ids), strict=True):
                torch.testing.assert_close(given, original, rtol=0, atol=0, equal_nan=True, check_dtype=False)


@every_rig(sizes=(1, 2))
def test_one_token_cannot_harm_another_and_inputs_stay_as_they_were(rig, size):
    run_ranks(size, hostile_neighbours, rig)


def replayed(rig):
    device, config = rig.start(), rig.config(max_tokens_per_rank=8)
    weights, tokens = random_weights(config), 12 - dist.get_rank()
    with FusedMoeFactory(config) as factory:
        moe = factory.create(shard(weights, factory.local_experts, device))
        factory.warmup()
        batch, graph = random_batch(config, tokens, device=device), torch.cuda.CUDAGraph()
        with factory.step(tokens), torch.cuda.graph(graph):
            out = moe(*batch)
        for seed in range(10):
            for part, fresh in zip(batch, random_batch(config, tokens, seed=seed * 8 + dist.get_rank()), strict=True):
                part.copy_(fresh)
            with factory.step(tokens):
                graph.replay()
            check(config, weights, batch, out, rig.tolerance("bf16"))
        torch.cuda.set_sync_debug_mode("error")
        with factory.step(tokens):
            moe(*batch)
        torch.cuda.set_sync_debug_mode("default")


@every_rig(cpu=False)
def test_a_captured_step_replays_with_new_tokens_and_ids_and_outlives_its_factory(rig, size):
    run_ranks(size, replayed, rig)
