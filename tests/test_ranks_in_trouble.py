"""Ranks that refuse their input, disagree, die or stall."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, MoeConfig, PeerError, with_heartbeat
from tests.ranks import run_ranks, try_ranks
from tests.reference import random_batch, random_weights, reference, row_error, shard

CONFIG = MoeConfig(hidden_size=32, intermediate_size=32, expert_num=6, moe_k=2, max_tokens_per_rank=2, timeout_s=30)
WEIGHTS = random_weights(CONFIG, "fp32")
BATCH = random_batch(CONFIG, 5, torch.float32)
NARROW = (BATCH[0][:, :31], *BATCH[1:])


def build(layers=1, group=None, **fields):
    factory = FusedMoeFactory(CONFIG.replace(**fields), group)
    return factory, *(factory.create(shard(WEIGHTS, factory.local_experts)) for _ in range(layers))


def is_right(out):
    return row_error(out, reference(CONFIG, WEIGHTS, *BATCH)) < 1e-5


def culprit():
    return dist.get_rank() == 1


def told_about(words):
    """The culprit raises its own error, and the others hear of it."""
    return pytest.raises(ValueError if culprit() else PeerError, match=words)


def refusal_outside_a_step():
    factory, moe = build()
    with told_about(r"hidden_states has shape \[5, 31\]"):
        moe(*NARROW if culprit() else BATCH)
    with told_about("num_tokens is -1"), factory.step(-1 if culprit() else 5):
        pass
    with told_about("down has shape"):
        mine = shard(WEIGHTS, factory.local_experts)
        factory.create(type(mine)(mine.gate_up, mine.down[:, :3] if culprit() else mine.down))
    assert is_right(moe(*BATCH))
    factory.close()


def refusal_inside_a_step():
    factory, first, second = build(2)

    def spoiled_step():
        with factory.step(5):
            outs = first(*NARROW if culprit() else BATCH), second(*BATCH)
            assert outs[0].isnan().all() if culprit() else is_right(outs[0])
            assert is_right(outs[1])

    for next_agreement in (lambda: first(*BATCH), factory.close):
        if culprit():
            with pytest.raises(ValueError, match="31"):
                spoiled_step()
        else:
            spoiled_step()
        if culprit() and next_agreement == factory.close:
            factory.close()
        else:
            with pytest.raises(PeerError, match=r"an earlier step went wrong.*31"):
                next_agreement()
        assert factory.coordinator.ended or is_right(first(*BATCH))


def different_configurations():
    with pytest.raises(ValueError, match=r"max_tokens_per_rank \(2 on rank 0/2, 8 on rank 1\)"):
        build(max_tokens_per_rank=8 if culprit() else 2)
    factory = FusedMoeFactory(CONFIG)
    with pytest.raises(ValueError, match=r"format \('fp32' on rank 0/2, 'bf16' on rank 1\)"):
        factory.create(shard(random_weights(CONFIG, "bf16" if culprit() else "fp32"), factory.local_experts))
    factory.close()


def different_layer_order():
    factory, *layers = build(2)
    mine = layers[::-1] if culprit() else layers
    with pytest.raises(PeerError, match="layer 0 on rank 0/2, layer 1 on rank 1"):
        mine[0](*BATCH)
    with pytest.raises(PeerError, match="this rank was in layer"), factory.step(5):
        outs = [moe(*BATCH) for moe in mine]
    assert all(out.isnan().all() for out in outs)
    with pytest.raises(PeerError, match="an earlier step went wrong"), factory.step(5):
        pass
    assert is_right(layers[0](*BATCH))
    factory.close()


def different_counts():
    factory, _ = build()
    with factory.step(counts=[1, 2 if culprit() else 1, 1]):
        pass
    with pytest.raises(PeerError, match="different counts"):
        factory.close()


def ranks_that_finish_early():
    factory, *layers = build(2)
    for _ in range(dist.get_rank() * 2):
        with factory.step(5):
            assert all(is_right(moe(*BATCH)) for moe in layers)
    factory.drain()
    factory.close()


def an_empty_step_while_the_others_drain():
    factory, moe = build()
    if culprit():
        with factory.step(0):
            moe.idle()
        with factory.step(5):
            assert is_right(moe(*BATCH))
    factory.drain()
    factory.close()


def an_error_in_a_round_that_the_host_catches():
    factory, moe = build()
    if culprit():
        moe.executor.run = mock.Mock(side_effect=ValueError("the kernel broke"))
    with factory.step(5):
        with told_about("the kernel broke"):
            moe(*BATCH)
        with pytest.raises(RuntimeError, match="cannot be used any more"):
            moe(*BATCH)


def a_host_error_on_one_rank():
    factory, moe = build()
    with told_about("the host broke"), factory.step(5):
        if culprit():
            raise ValueError("the host broke")
        moe(*BATCH)
    with pytest.raises(RuntimeError, match="cannot be used any more"):
        moe(*BATCH)
    dist.barrier()  # the culprit lives on, so it was leaving that freed the others


def one_rank_closes_early():
    factory, moe = build()
    with pytest.raises(PeerError, match="closing on rank 1"):
        factory.close() if culprit() else moe(*BATCH)


def a_slow_block_within_another():
    factory, moe = build()
    factory.coordinator.timeout_s = 0.1  # how often the heart beats
    with told_about("too slow"), with_heartbeat(factory.coordinator, "loading"):
        for _ in range(dist.get_rank()):
            with with_heartbeat(factory.coordinator, "compiling"):
                time.sleep(0.1)
        if culprit():
            raise ValueError("too slow")
    assert not factory.coordinator.has_heartbeat and is_right(moe(*BATCH))


def groups_within_the_world():
    groups = [dist.new_group(ranks) for ranks in ([0], [1, 2])]
    for _ in range(1 + (dist.get_rank() > 0)):
        factory, moe = build(group=groups[dist.get_rank() > 0])
        assert is_right(moe(*BATCH))
        factory.close()


@pytest.mark.parametrize(
    "scenario",
    [
        refusal_outside_a_step,
        refusal_inside_a_step,
        different_configurations,
        different_layer_order,
        different_counts,
        ranks_that_finish_early,
        an_empty_step_while_the_others_drain,
        an_error_in_a_round_that_the_host_catches,
        a_host_error_on_one_rank,
        one_rank_closes_early,
        a_slow_block_within_another,
        groups_within_the_world,
    ],
)
def test_every_rank_learns_of_it_and_none_hangs(scenario):
    run_ranks(3, scenario, deadline_s=25)


def move_the_store_into_the_culprit():
    """As it lives in rank 0 of a job that starts from MASTER_ADDR. Its own timeout is five minutes."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if culprit() else None
    port = [store and store.port]
    dist.broadcast_object_list(port, 1)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store or dist.TCPStore("127.0.0.1", *port), rank=rank, world_size=size)


def lose_a_rank(how, when):
    def strike(*_):
        os.kill(os.getpid(), how)
        time.sleep(60)

    move_the_store_into_the_culprit()
    dist.barrier()
    with pytest.raises(PeerError, match="lost contact"):
        if when == "at start-up" and culprit():
            strike()
        _, moe = build(timeout_s=2)
        if when == "between dispatch and combine" and culprit():
            moe.executor.run = strike
        if when == "between chunks" and culprit():
            dispatch = moe.router.dispatch
            moe.router.dispatch = lambda *args: (setattr(moe.router, "dispatch", strike), dispatch(*args))[1]
        moe(*BATCH)
    if when != "at start-up":
        with pytest.raises(RuntimeError, match="cannot be used any more"):
            moe(*BATCH)
    return "raised"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("when", ["at start-up", "between dispatch and combine", "between chunks"])
def test_survivors_raise_and_refuse_further_calls(how, when):
    outcomes = try_ranks(4, lose_a_rank, how, when, deadline_s=30, expendable=[1])
    assert [outcome.error or outcome.value for outcome in outcomes] == ["raised", None, "raised", "raised"]
