"""Ranks that all hold the same tokens, and whose host adds their results."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, MoeConfig
from rtp_llm_mori.comm.communicator import Communicator
from tests.ranks import run_ranks
from tests.reference import activation_dtype, random_batch, random_weights, reference, row_error, shard
from tests.rigs import RIGS

SHAPE = {"hidden_size": 64, "intermediate_size": 32, "expert_num": 5, "moe_k": 2}
CONFIG = MoeConfig(**SHAPE, partial_sums=True, max_tokens_per_rank=4)
(GPU,) = (rig for rig in RIGS if rig.name == "nccl-triton")


def silence():
    return mock.patch.object(Communicator, "all_gather", side_effect=AssertionError("ranks talked"))


def total(out):
    dist.all_reduce(out := out.to("cpu", torch.float32, copy=True))
    return out


def added_up(fields):
    config = CONFIG.replace(**fields)
    weights = random_weights(config, "fp32")
    with FusedMoeFactory(config) as factory:
        moe = factory.create(shard(weights, factory.local_experts))
        assert factory.coordinator.size == 3 and moe.case.max_rows == 4
        for tokens in (9, 1):
            batch = random_batch(config, tokens, torch.float32)
            with silence():
                outs = [moe(*batch)]
                for step in (factory.step(tokens), factory.step(counts=[tokens] * 3)):
                    with step:
                        outs.append(moe(*batch))
                factory.drain()
            assert all(row_error(total(out), reference(config, weights, *batch)) < 1e-5 for out in outs)
        with silence():
            with pytest.raises(ValueError, match="hidden_states has shape"):
                moe(batch[0][:, 1:], *batch[1:])
            with pytest.raises(ValueError, match="all must hold the same"), factory.step(counts=[1, 2, 1]):
                pass
            assert torch.equal(moe(*batch), outs[0])


@pytest.mark.parametrize("fields", [{}, {"tp_size": 3, "expert_num": 2}], ids=["plain", "more ranks than experts"])
def test_the_ranks_results_add_up_to_the_layer_with_no_exchange(fields):
    run_ranks(3, added_up, fields)


@pytest.mark.parametrize(("format", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float32)])
def test_it_compiles_whole_and_a_float16_part_is_float32(format, dtype):
    moe = FusedMoeFactory(CONFIG).create(random_weights(CONFIG, format))
    batch = random_batch(CONFIG, 6, activation_dtype(format))
    compiled = torch.compile(lambda *batch: moe(*batch).clone(), fullgraph=True, backend="aot_eager")
    assert (out := compiled(*batch)).dtype == dtype and torch.equal(out, moe(*batch))


def refusals():
    with pytest.raises(ValueError, match="tp_size is 2, and partial_sums"):
        FusedMoeFactory(CONFIG.replace(tp_size=2))
    with pytest.raises(ValueError, match="use_mori_ep is on, and with partial_sums"):
        FusedMoeFactory(CONFIG.replace(use_mori_ep=True))
    factory = FusedMoeFactory(CONFIG.replace(router="torch_distributed"))
    with pytest.raises(ValueError, match="partial_sums is on, so no token travels"):
        factory.create(shard(random_weights(CONFIG), factory.local_experts))


def test_what_contradicts_it_is_refused_by_name():
    run_ranks(4, refusals)


def captured(rig):
    device, config = rig.start(), rig.config(partial_sums=True)
    weights = random_weights(config)
    with FusedMoeFactory(config) as factory:
        moe = factory.create(shard(weights, factory.local_experts, device))
        factory.warmup()
        batch, graph = random_batch(config, 6, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = moe(*batch)
        for part, new in zip(batch, fresh := random_batch(config, 6, seed=1), strict=True):
            part.copy_(new)
        graph.replay()
        assert row_error(total(out), reference(config, weights, *fresh)) < rig.tolerance("bf16")


@pytest.mark.gpu(2)
def test_it_is_captured_without_a_step():
    run_ranks(2, captured, GPU)
