"""Placing, counting and moving experts in real layers, on every rig."""

import logging
import os
import random
import time
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, MoeConfig, PeerError, TopK
from rtp_llm_mori.balancing.files import read_load, write_placement
from rtp_llm_mori.balancing.replicas import imbalance
from rtp_llm_mori.comm.communicator import Communicator
from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.layer import module
from rtp_llm_mori.strategy import select
from tests.balancing.moves import move_at_random, shuffled
from tests.ranks import interpreting, run_ranks, try_ranks
from tests.reference import activation_dtype, random_batch, random_weights, reference, row_error, shard, tolerance
from tests.rigs import every_rig

CONFIG = MoeConfig(hidden_size=16, intermediate_size=16, expert_num=8, moe_k=2, timeout_s=60)
WEIGHTS = random_weights(CONFIG, "fp32", bias=True)
MODES = pytest.mark.parametrize("mode", [{}, {"tp_size": 2}, {"partial_sums": True}], ids=["data", "tp", "partial"])


def build(factory, weights=WEIGHTS, **keywords):
    return factory.create(shard(weights, factory.local_experts, "cpu"), **keywords)


def skewed_batch(config, tokens, seed=0, rank=None):
    """Most tokens choose the first experts. Ranks that must hold the same tokens do."""
    holders = dist.get_world_size() if config.partial_sums else config.tp_size
    seed = 8 * seed + (dist.get_rank() if rank is None else rank) // holders
    x, routing, _ = random_batch(config, tokens, torch.float32, seed)
    scores = torch.rand(tokens, config.expert_num, generator=torch.Generator().manual_seed(seed))
    return x, routing.nan_to_num(), (scores + torch.linspace(1, 0, config.expert_num)).topk(config.moe_k).indices


def is_right(config, moe, batch, weights=WEIGHTS):
    out = moe(*batch)
    if config.partial_sums:
        dist.all_reduce(out)
    return row_error(out, reference(config, weights, *batch)) < 1e-4


def placed_then_moved_at_random(rig, folder):
    device, rank, size = rig.start(), dist.get_rank(), dist.get_world_size()
    for seed, format in enumerate(rig.formats):
        draw, path = random.Random(seed), folder / f"{rank}.json"
        config = rig.config(redundant_expert=draw.choice([0, 1, 5]), placement_file=str(path), rebalance_steps=10**6)
        write_placement(path, np.stack([shuffled(config, draw) for _ in range(3)]), size)
        weights = random_weights(config, format, bias=not rig.is_aiter, seed=seed)
        batch = random_batch(config, 3 * (rank != 1), activation_dtype(format), rank)
        calls = (2,) if rig.is_slow else (0, 1, 1)  # the moves before each
        with FusedMoeFactory(config) as factory:
            with torch.inference_mode(seed % 2 == 1):
                moe = factory.create(shard(weights, factory.local_experts, device), layer=2)
            for moves in calls:
                for _ in range(moves):
                    move_at_random(factory, moe, draw)
                out = moe(*(part.to(device) for part in batch)).cpu()
                assert not len(out) or row_error(out, reference(config, weights, *batch)) < rig.tolerance(format), (
                    format
                )
            dist.all_reduce(chosen := batch[2][batch[2] >= 0].bincount(minlength=config.expert_num))
            assert torch.equal(factory.expert_load()[2], len(calls) * chosen)


@every_rig(sizes=(2, 3), slow=True)
def test_results_hold_under_any_placement_and_any_move(rig, size, tmp_path):
    run_ranks(size, placed_then_moved_at_random, rig, tmp_path)


def counted(mode, path):
    config = CONFIG.replace(**mode, layer_num=5, max_tokens_per_rank=4, save_load_file=str(path))
    senders = 1 if mode else 2
    chosen = sum(skewed_batch(config, 11, rank=rank)[2][:7].flatten().bincount(minlength=8) for rank in range(senders))
    for runs in (1, 2):
        with FusedMoeFactory(config) as factory:
            first, second, draft = build(factory, layer=1), build(factory), build(factory, layer=5)
            factory.warmup()
            x, routing, ids = skewed_batch(config, 11)
            with factory.step(11, warmup=True):
                first(x, routing, ids)
            with factory.step(11, real_tokens=7):
                first(x, routing, ids), second(x, routing, torch.full_like(ids, -1))
                with pytest.raises(RuntimeError, match="between steps"):
                    factory.expert_load()
            draft(x, routing, ids)
            load = factory.expert_load()
        assert load.dtype == torch.int64 and load.sum(1).tolist() == [0, 14 * senders, 0, 0, 0, 22 * senders]
        assert torch.equal(load[1], chosen)
        dist.barrier()
        assert (read_load(path) == runs * load[:5].numpy()).all(), "a restart adds to the recording"
    with FusedMoeFactory(CONFIG.replace(**mode, fake_balance_expert=True)) as factory:
        build(factory)(x, routing, ids)
        assert not factory.expert_load().any()
    with pytest.raises((ValueError, PeerError), match="another model's"):
        FusedMoeFactory(config.replace(layer_num=4))


@MODES
def test_each_real_token_counts_once_and_is_saved(mode, tmp_path):
    run_ranks(2, counted, mode, tmp_path / "new" / "load.json")


def serving(mode):
    config = CONFIG.replace(**mode, rebalance_steps=3, redundant_expert=2)
    with FusedMoeFactory(config) as factory:
        layers = [build(factory), build(factory)]
        for step in range(4):  # these add load, but no expert may move
            with factory.step(200, real_tokens=None if step < 3 else 0):
                assert all(is_right(config, moe, skewed_batch(config, 200, step)) for moe in layers)
        before = imbalance(factory.rank_load(factory.expert_load()).numpy())
        assert not any(moe.expert_map.version for moe in layers)
        for step in range(0 if not mode and dist.get_rank() == 3 else 4):
            with factory.step(200):
                assert all(is_right(config, moe, skewed_batch(config, 200, step)) for moe in layers)
        factory.drain()
        after = imbalance(factory.rank_load(factory.expert_load()).numpy())
        assert (before > 2).all() and (after < 1.2).all(), (before, after)
        assert factory.rebalance() == 0


@MODES
def test_experts_move_between_steps_and_the_imbalance_falls(mode):
    run_ranks(4, serving, mode)


def by_hand():
    log = logging.getLogger("rtp_llm_mori.layer.expert_load")
    with FusedMoeFactory(CONFIG) as factory, mock.patch.object(log, "warning") as warning:
        mine = shard(WEIGHTS, factory.local_experts, "cpu")
        busy, quiet, batch = factory.create(mine), factory.create(mine), skewed_batch(CONFIG, 300)
        for _ in range(8):
            with factory.step(300):
                busy(*batch)
        assert warning.call_count == (dist.get_rank() == 0)
        load = factory.expert_load()
        assert [("--rebalance_steps" in call.args[0]) for call in warning.mock_calls] == [True] * (dist.get_rank() == 0)
        assert factory.rebalance() > 0 and imbalance(factory.rank_load(load).numpy())[0] < 1.05
        assert is_right(CONFIG, busy, batch) and is_right(CONFIG, quiet, batch), "the layers shared their weights"


def test_a_costly_imbalance_is_told_once_and_rebalance_cures_it():
    run_ranks(2, by_hand)


def with_fewer_experts_than_ranks():
    config, draw = CONFIG.replace(expert_num=2, redundant_expert=1), random.Random(0)
    weights = random_weights(config, "fp32")
    with FusedMoeFactory(config) as factory:
        moe = build(factory, weights)
        for tokens in (3, 100, 3):
            assert is_right(config, moe, skewed_batch(config, tokens), weights)
            move_at_random(factory, moe, draw)


def test_a_rank_may_hold_only_a_spare_or_nothing():
    run_ranks(4, with_fewer_experts_than_ranks)


class AnotherPackages(TorchExperts):
    """It inherits a way to move experts, which knows nothing of what it may keep besides."""


def with_a_fixed_executor(path):
    write_placement(path := path / str(dist.get_rank()), np.arange(8)[None, ::-1], 2)
    with mock.patch.object(select, "EXECUTORS", (AnotherPackages,)):
        with FusedMoeFactory(CONFIG.replace(placement_file=str(path))) as factory:
            placed, draft = build(factory), build(factory)
            assert draft.expert_map.replicas.experts.tolist() == list(range(8))
            with pytest.raises(ValueError, match=r"torch executor \(AnotherPackages\) cannot move experts"):
                factory.rebalance()
            assert all(is_right(CONFIG, moe, skewed_batch(CONFIG, 3)) for moe in (placed, draft))
        with pytest.raises(ValueError, match="cannot move experts"):
            build(FusedMoeFactory(CONFIG.replace(rebalance_steps=1)))
    write_placement(path, np.roll(np.arange(8), dist.get_rank())[None], 2)
    with pytest.raises(ValueError, match="ranks disagree on the content of placement_file"):
        FusedMoeFactory(CONFIG.replace(placement_file=str(path)))


def test_any_executor_can_be_placed_and_one_that_cannot_move_says_so(tmp_path):
    run_ranks(2, with_a_fixed_executor, tmp_path)


def dying_in_a_move(collectives):
    factory = FusedMoeFactory(CONFIG)
    moe, send, done = build(factory), Communicator.all_to_all_rows, []

    def send_and_die(*args):
        done.append(send(*args))
        return os._exit(9) if len(done) == collectives else done[-1]

    if dist.get_rank() == 1:
        Communicator.all_to_all_rows = send_and_die
    held = [tensor.clone() for tensor in moe.executor.buffers()]
    with pytest.raises(PeerError, match="lost contact"):
        factory._balancer.mover.move(moe, np.arange(8)[::-1])
    assert all(map(torch.equal, held, moe.executor.buffers()))
    with pytest.raises(RuntimeError, match="cannot be used any more"):
        moe(*skewed_batch(CONFIG, 3))


@pytest.mark.parametrize("collectives", [1, 4], ids=["midway", "at the end"])
def test_a_rank_that_dies_during_a_move_is_an_error(collectives):
    survivor, dead = try_ranks(2, dying_in_a_move, collectives)
    assert (survivor.error, survivor.exit_code, dead.exit_code) == (None, 0, 9)


def with_a_shared_expert(mode):
    config = CONFIG.replace(**mode, redundant_expert=3, max_tokens_per_rank=150)
    one = config.replace(expert_num=1, moe_k=1)
    shared = random_weights(one, "fp32", bias=True, seed=1)
    with FusedMoeFactory(config) as factory:
        moe, plain = build(factory, shared=shared), build(factory)
        for tokens, gate in ((5, None), (200, torch.linspace(0, 2, 200)), (7, torch.linspace(0, 2, 7)[:, None])):
            x, routing, ids = batch = skewed_batch(config, tokens)
            out = moe(*batch, gate)
            if config.partial_sums:
                dist.all_reduce(out)
            gates = torch.ones(tokens, 1) if gate is None else gate.view(-1, 1)
            expected = reference(config, WEIGHTS, *batch) + reference(one, shared, x, gates, 0 * ids[:, :1])
            assert row_error(out, expected) < 1e-4 and is_right(config, plain, batch)
            move_at_random(factory, moe, random.Random(tokens))
        assert torch.equal(*factory.expert_load()), "the shared expert is no load"
        with pytest.raises(ValueError, match="has no shared expert"):
            plain(x, routing, ids, gate)
        with pytest.raises(ValueError, match="pass one like them"):
            build(factory, shared=random_weights(one, "bf16"))


@MODES
def test_a_shared_expert_runs_as_one_more_slot(mode):
    run_ranks(2, with_a_shared_expert, mode)


def test_a_layer_may_have_its_own_width_and_limit():
    own = {"intermediate_size": 24, "swiglu_limit": 0.1}
    weights, batch = random_weights(CONFIG.replace(**own), "fp32"), random_batch(CONFIG, 5, torch.float32)
    with FusedMoeFactory(CONFIG) as factory:
        assert is_right(CONFIG.replace(**own), factory.create(weights, **own), batch, weights)
        assert is_right(CONFIG, factory.create(WEIGHTS), batch)


def test_weights_may_scale_the_input():
    x, routing, ids = random_batch(CONFIG, 9, torch.float32)
    ones = torch.ones(9, 1)
    expected = sum(reference(CONFIG, WEIGHTS, x * routing[:, [k]], ones, ids[:, [k]]) for k in range(2))
    with FusedMoeFactory(CONFIG.replace(weight_on_input=True)) as factory:
        assert row_error(factory.create(WEIGHTS)(x, routing, ids), expected) < 1e-4
        assert factory.expert_load().sum() == (ids >= 0).sum()


def with_one_ranks_scales_far_apart():
    """MXFP4 packing gives such rows a scale of their own, which every rank then needs room for."""
    interpreting()
    config = CONFIG.replace(hidden_size=64, intermediate_size=64, expert_num=2, executor="triton", rebalance_steps=9)
    weights, batch = random_weights(config, "mxfp4"), random_batch(config, 2, torch.bfloat16)
    weights.down_scale[0] += 20
    with FusedMoeFactory(config) as factory:
        factory._balancer.mover.move(moe := build(factory, weights), np.array([1, 0]))
        assert row_error(moe(*batch), reference(config, weights, *batch)) < tolerance("mxfp4")


def test_an_expert_may_move_to_a_rank_whose_own_pack_more_simply():
    run_ranks(2, with_one_ranks_scales_far_apart)


def compiling_slowly():
    with FusedMoeFactory(CONFIG.replace(timeout_s=2)) as factory:
        moe = build(factory)
        moe.executor.warmup = lambda: time.sleep(3 * dist.get_rank())
        factory.warmup()
        assert is_right(CONFIG, moe, skewed_batch(CONFIG, 3))


def test_a_warm_up_may_outlast_the_timeout():
    run_ranks(2, compiling_slowly)


def from_logits(mode):
    config = CONFIG.replace(**mode, redundant_expert=3)
    topk = TopK(8, 2, scoring="sigmoid", bias=torch.linspace(0.2, 0, 8))
    shared = random_weights(config.replace(expert_num=1, moe_k=1), "fp32", bias=True, seed=1)
    with FusedMoeFactory(config) as factory:
        fused, apart = build(factory, shared=shared), build(factory, shared=shared)
        for tokens in (0, 5, 300):
            x, gate, _ = skewed_batch(config, tokens)
            logits = x[:, :8]
            assert torch.equal(fused.from_logits(x, logits, topk, gate[:, :1]), apart(x, *topk(logits), gate[:, :1]))
        assert torch.equal(*factory.expert_load())
        with pytest.raises(ValueError, match="topk picks 3 of 8 experts"):
            fused.from_logits(x, logits, TopK(8, 3))
        with pytest.raises(ValueError, match=r"logits has shape \[299, 8\]"):
            fused.from_logits(x, logits[1:], topk)


@MODES
def test_a_call_from_logits_is_the_gate_and_then_the_layer(mode):
    run_ranks(2, from_logits, mode)


@pytest.mark.parametrize("fields", [{}, {"fake_balance_expert": True}], ids=["fused", "apart"])
def test_warmup_meets_every_variant_of_the_gate_and_counts_nothing(fields):
    def variants(route):
        calls = ((*call.args, None, None, None)[2:6] for call in route.call_args_list)
        return {tuple(getattr(it, "dtype", it is None) for it in call) for call in calls}

    config, topk, x = CONFIG.replace(**fields), TopK(8, 2), torch.randn(5, 16).bfloat16()
    shared = random_weights(config.replace(expert_num=1, moe_k=1), "bf16")
    with FusedMoeFactory(config) as factory, mock.patch.object(module, "route", wraps=module.route) as route:
        moe = factory.create(random_weights(config, "bf16"), shared=shared)
        moe.warmup(topk)
        warm = variants(route)
        assert not factory.expert_load().any()
        route.reset_mock()
        for logits, shared_weights in product((x[:, :8], x[:, :8].float()), (None, x[:, 0], x[:, 0].float())):
            moe.from_logits(x, logits, topk, shared_weights)
        assert variants(route) == warm
        with pytest.raises(ValueError, match="topk picks 3 of 8 experts"):
            moe.warmup(TopK(8, 3))


def test_a_call_from_logits_compiles_whole_and_has_no_backward():
    topk, x = TopK(8, 2, renormalize=True), torch.randn(5, 16)
    with FusedMoeFactory(CONFIG) as factory:
        moe = factory.create(WEIGHTS)
        compiled = torch.compile(lambda x: moe.from_logits(x, x[:, :8], topk), fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x), moe(x, *topk(x[:, :8])))
        with pytest.raises(RuntimeError, match="no autograd formula"):
            moe.from_logits(x, x[:, :8].clone().requires_grad_(), topk).sum().backward()


def test_a_warm_up_takes_one_layer_of_each_kind():
    with FusedMoeFactory(CONFIG) as factory, mock.patch.object(TorchExperts, "warmup", autospec=True) as warmup:
        first, _ = factory.create(WEIGHTS), factory.create(WEIGHTS)
        others = factory.create(WEIGHTS, swiglu_limit=1), factory.create(random_weights(CONFIG, "fp32"))
        factory.warmup()
    assert {call.args[0] for call in warmup.mock_calls} == {moe.executor for moe in (first, *others)}
