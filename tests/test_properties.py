"""Random layers, batches, moves and worlds against the float64 answer. `--cases N` sets how many each world runs."""

import math
import random

import pytest
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, MoeConfig
from tests.balancing.moves import move_at_random
from tests.ranks import run_ranks
from tests.reference import activation_dtype, random_batch, random_weights, reference, shard
from tests.rigs import RIGS

ACTIVATIONS = next(option.choices for option in MoeConfig.options() if option.name == "activation")
SLOWER = 5  # a rig in Triton's interpreter runs this many times fewer cases


def sizes(rig):
    """Every size, where that is quick."""
    return range(1, 9) if 1 in rig.sizes and not rig.on_gpu and not rig.is_interpreted else rig.sizes


def random_case(rig, draw):
    format, experts = draw.choice(rig.formats), draw.randint(2, 20)
    unit, most = (32, 5) if format == "mxfp4" else (1, 150)
    config = rig.config(
        hidden_size=unit * draw.randint(1, most),
        intermediate_size=unit * draw.randint(1, most),
        expert_num=experts,
        moe_k=draw.randint(rig.nodes, min(experts, 8)),
        activation=draw.choice(ACTIVATIONS),
        max_tokens_per_rank=draw.choice([1, 2, 3, 7, 16, 64]),
    )
    if rig.is_aiter:  # it declines the rest
        config = config.replace(hidden_size=draw.choice([256, 512]), activation="silu")
    longest = min(3 * config.max_tokens_per_rank + 1, 40)
    counts = [draw.choice([0, 1, draw.randint(0, longest)]) for _ in range(dist.get_world_size())]
    return config, format, counts


def run_cases(rig, cases):
    device, rank = rig.start(), dist.get_rank()
    for case in range(cases):
        seed = case * 8 + dist.get_world_size()
        draw = random.Random(seed)
        config, format, counts = random_case(rig, draw)
        weights = random_weights(config, format, bias=draw.random() < 0.3 and not rig.is_aiter, seed=seed)
        x, routing, ids = random_batch(config, counts[rank], activation_dtype(format), seed * 8 + rank)
        routing[ids < 0] = float("nan")
        moves = draw.randint(0, 2) if dist.get_world_size() > 1 else 0
        if moves:
            config = config.replace(redundant_expert=draw.randint(0, config.expert_num), rebalance_steps=10**6)
        with FusedMoeFactory(config) as factory:
            moe = factory.create(shard(weights, factory.local_experts, device))
            batch = x.to(device), routing.to(device), (ids.int() if case % 2 else ids).to(device)
            outs = [moe(*batch).cpu()]
            for _ in range(moves):
                move_at_random(factory, moe, draw)
                outs.append(moe(*batch).cpu())

        expected, about = reference(config, weights, x, routing, ids), f"case {case}: {format}, {counts}, {config}"
        # A narrow row can cancel to almost nothing, so allow for the size of its terms, which are about 1.
        size = expected.norm(dim=1) + routing.nan_to_num().norm(dim=1)
        if format.startswith("fp8") and config.intermediate_size < 8:
            size *= 2  # with so few terms, rounding the tokens to FP8 does not average out
        for out in outs:
            assert out.shape == x.shape and out.dtype == x.dtype, about
            assert ((out - expected).norm(dim=1) <= rig.tolerance(format) * size).all(), about


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("rig", "size"), [rig.world(size) for rig in RIGS for size in sizes(rig)])
def test_any_case_matches_the_reference(rig, size, request):
    cases = math.ceil(request.config.getoption("--cases") / (SLOWER if rig.is_interpreted else 1))
    run_ranks(size, run_cases, rig, cases, deadline_s=120 + 10 * cases)
