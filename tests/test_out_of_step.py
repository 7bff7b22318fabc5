"""Ranks that are out of step get NaN and an error that says how, on every router. They never get finite wrong rows."""

from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, Handle, PeerError, Router, Rows
from rtp_llm_mori.strategy import select
from tests.ranks import run_ranks
from tests.reference import random_batch, random_weights, reference, row_error, shard
from tests.rigs import RIGS, every_rig


class Model:
    """Three layers. Every token goes to the last rank, and to each of the others in turn, unless it is `homebound`."""

    def __init__(self, rig, device, **fields):
        self.device, self.limit = device, rig.tolerance("bf16")
        self.config = rig.config(expert_num=4, moe_k=2, max_tokens_per_rank=8, **fields)
        self.weights = [random_weights(self.config, seed=seed) for seed in range(3)]
        self.factory = factory = FusedMoeFactory(self.config)
        self.layers = [factory.create(shard(each, factory.local_experts, device)) for each in self.weights]

    def call(self, layer, tokens, homebound=False):
        """A function that gives each row's fate: True if it is right, and False if it is NaN."""
        x, weights, ids = random_batch(self.config, tokens)
        # On MoRI only a rank that receives a foreign row raises within the step.
        ids[:, 0], ids[:, 1] = 2 * (torch.arange(tokens) % (dist.get_world_size() - 1)), 3
        if homebound:
            ids[:] = self.factory.local_experts[0]
        out = self.layers[layer](*(part.to(self.device) for part in (x, weights, ids)))

        def fates():
            right, lost = reference(self.config, self.weights[layer], x, weights, ids), out.isnan().all(1)
            assert row_error(out.cpu()[~lost.cpu()], right[~lost.cpu()]) < self.limit
            return (~lost).tolist()

        return fates

    def spoilt_step(self, words, calls, **step):
        with pytest.raises(PeerError, match=f"out of step.*{words}"), self.factory.step(**step):
            fates = [each() for each in calls()]  # which waits for the device
        with pytest.raises(PeerError, match="an earlier step went wrong"), self.factory.step(1):
            pass
        assert all(self.call(0, 3)())
        return fates


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def other_layers(rig, device):
    model = Model(rig, device)
    with model.factory:
        counts, order = [11] * dist.get_world_size(), (1, 0, 2) if is_last() else (0, 1, 2)
        for step in ({"num_tokens": 11}, {"counts": counts}):
            fates = model.spoilt_step("in layer", lambda: [model.call(n, 11) for n in order], **step)
            assert fates == [[False] * 11, [False] * 11, [True] * 11]
        # A skipped layer, and one called twice in its place.
        fates = model.spoilt_step("in layer", lambda: [model.call(n, 2) for n in (0, 1 + is_last(), 2)], num_tokens=2)
        assert fates == [[True] * 2, [False] * 2, [True] * 2]


def other_plans(rig, device):
    model, tokens = Model(rig, device), 2 if is_last() else 7
    with model.factory:
        counts = [tokens] * dist.get_world_size()
        assert model.spoilt_step("room for", lambda: [model.call(0, tokens)], counts=counts) == [[False] * tokens]


def other_placements(rig, device):
    model = Model(rig, device)
    with model.factory:
        version = placement_version(model.layers[1])
        version += is_last()
        assert model.spoilt_step("placement", lambda: [model.call(1, 4)], num_tokens=4) == [[False] * 4]


def tensor_parallel_members(rig, device):
    """No row crosses between them, so only their gather can tell."""
    model = Model(rig, device, tp_size=2)
    with model.factory:
        (fates,) = model.spoilt_step("in layer", lambda: [model.call(int(is_last()), 4, True)], num_tokens=4)
        assert not any(fates[:2] if is_last() else fates[2:])
        (fates,) = model.spoilt_step("held", lambda: [model.call(0, 4 + 2 * is_last())], num_tokens=6)
        assert not any(fates[:3] if is_last() else fates[2:])


def placement_version(moe):
    return moe.expert_map.version


def every_way(rig):
    device = rig.start()
    other_layers(rig, device)
    other_placements(rig, device)
    if "use_mori_ep" in rig.options or not rig.on_gpu:  # NCCL does not survive collectives of unequal sizes
        other_plans(rig, device)
    if dist.get_world_size() == 2:
        tensor_parallel_members(rig, device)


@every_rig(sizes=(2, 3))
def test_another_layer_plan_or_placement_gives_nan_and_an_error_and_later_calls_work(rig, size):
    run_ranks(size, every_way, rig)


class Foreign(Router):
    """Written to the manual alone: it knows nothing of tags."""

    name = "foreign"

    @classmethod
    def declines(cls, case):
        return None

    def dispatch(self, tokens, size, out):
        x, weights, ids, _, _ = tokens
        everyone = [None] * self.coordinator.size
        dist.all_gather_object(everyone, (x, weights, ids))
        rows = Rows(*map(torch.cat, zip(*everyone, strict=True)))
        handle = Handle(rows, torch.empty_like(rows.x), out)
        handle.start = sum(len(theirs[0]) for theirs in everyone[: self.coordinator.rank])
        return handle

    def combine(self, handle):
        dist.all_reduce(sums := handle.results.float())
        handle.out.copy_(sums[handle.start :][: len(handle.out)])


def on_a_foreign_router():
    select.ROUTERS = (Foreign,)
    every_way(RIGS[0])


def test_another_packages_router_is_guarded_too():
    run_ranks(2, on_a_foreign_router)


def unequal_rounds(kind):
    model, tokens = Model(RIGS[0], RIGS[0].start()), 16 if kind == "counts" and not is_last() else 8
    called, outs = (1,) if kind == "skip" and is_last() else (0, 1), []
    with pytest.raises(PeerError, match="out of step"), model.factory, model.factory.step(counts=[tokens] * 2):
        outs.extend(model.call(n, tokens) for n in called)
    assert outs and not any(any(fates()) for fates in outs)


@pytest.mark.parametrize("kind", ["counts", "skip"])
def test_rounds_that_cross_layers_give_no_finite_row(kind):
    run_ranks(2, unequal_rounds, kind)


def a_whole_step_behind():
    """The same layer and plan, so only the step's number shows that the tokens are others."""
    model = Model(RIGS[0], RIGS[0].start(), tp_size=2)
    if is_last():
        with model.factory.step(counts=[4, 4]):
            pass
    with pytest.raises(PeerError, match=r"was in step \d and another"), model.factory.step(counts=[4, 4]):
        fates = model.call(0, 4)()
    assert fates == [not is_last()] * 2 + [is_last()] * 2


def test_a_tensor_parallel_member_takes_no_slice_from_another_step():
    run_ranks(2, a_whole_step_behind)


def one_round_more():
    model = Model(RIGS[0], RIGS[0].start(), timeout_s=3)
    with pytest.raises(PeerError, match="unequal numbers of rounds"), model.factory, model.factory.step(2):
        for layer in range(1 + is_last()):
            model.call(layer, 2)


def test_the_timeout_names_unequal_rounds_as_a_cause():
    run_ranks(2, one_round_more)


def replayed(rig):
    model, graphs, outs = Model(rig, rig.start()), [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    batch = random_batch(model.config, 4, device=model.device)
    batch[2][:] = torch.tensor([0, 3])
    with model.factory as factory:
        factory.warmup()
        for moe, graph in zip(model.layers, graphs, strict=False):
            with factory.step(4), torch.cuda.graph(graph):
                outs.append(moe(*batch))
        for mine, moves, words in ((0, 0, None), (is_last(), 0, "in layer"), (0, is_last(), "placement")):
            placement_version(model.layers[0]).add_(moves)
            with pytest.raises(PeerError, match=words) if words else nullcontext(), factory.step(4):
                graphs[mine].replay()
                assert outs[mine].isnan().all() if words else outs[mine].isfinite().all()
            with suppress(PeerError), factory.step(4):
                pass


@every_rig(sizes=(2,), cpu=False)
def test_replayed_graphs_carry_their_tags(rig, size):
    run_ranks(size, replayed, rig)
