"""The double fails a router that has any fault of RTP-LLM's, and the other easy mistakes.

Each faulty router is the production one with one thing changed, and the same trial passes the production one.
"""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.routers.mori import MoriEpInternodeRouter, MoriEpIntranodeRouter
from rtp_llm_mori.routers.mori.buffers import Buffers
from rtp_llm_mori.strategy import select
from tests.mori import double
from tests.mori.layers import Layer, hurry_the_watchdog, small_config
from tests.ranks import try_ranks
from tests.reference import random_weights

pytestmark = double.needs_wheel
TWO_NODES = {"ranks_per_node": 1}


def watched(call):
    """Fails what would slow every round on a GPU: a wait for the device, or a line of log."""

    def refuse(what):
        return mock.Mock(side_effect=double.Violation(f"the router {what}"))

    def guarded(*args):
        reads = dict.fromkeys(["item", "tolist", "cpu", "__bool__", "__int__", "__index__"], refuse("read the device"))
        with mock.patch.multiple(torch.Tensor, **reads), mock.patch.object(logging.Logger, "info", refuse("logged")):
            return call(*args)

    return guarded


def trial(router, counts, machine):
    """Each rank's first expert overflows, and no token asks for it."""
    double.install(**machine)
    select.ROUTERS = (router,)
    config = small_config()
    weights = random_weights(config)
    weights.down[::4] = torch.inf
    with FusedMoeFactory(config) as factory:
        layer = Layer(factory, weights=weights)
        x, topk_weights, ids = layer.batch(counts[dist.get_rank()])
        batch, built = (x, topk_weights, ids | 1), layer.moe.router
        built.dispatch, built.combine = watched(built.dispatch), watched(built.combine)
        if router is CountsItsOwnChunks:
            hurry_the_watchdog(factory)
        return layer.is_right(batch, layer.moe(*batch))


def run(router, counts=(11, 3), **machine):
    return try_ranks(2, trial, router, counts, machine, deadline_s=60)


def assert_raises_everywhere(outcomes, text):
    assert all(text in str(outcome.error) for outcome in outcomes), outcomes


def assert_silently_wrong(outcomes):
    assert not any(outcome.error for outcome in outcomes), outcomes
    assert False in [outcome.value for outcome in outcomes]


@pytest.mark.parametrize(("router", "machine"), [(MoriEpIntranodeRouter, {}), (MoriEpInternodeRouter, TWO_NODES)])
def test_the_production_routers_pass(router, machine):
    assert [outcome.value for outcome in run(router, **machine)] == [True, True]


class DispatchesEveryChunkFirst(MoriEpIntranodeRouter):
    held = ()

    def combine(self, handle):
        self.held = (*self.held, handle)
        for each in self.held if len(self.held) == 3 else ():
            super().combine(each)


def test_dispatching_every_chunk_before_combining_any_fails():
    assert_raises_everywhere(run(DispatchesEveryChunkFirst), "dispatch and combine alternate")


class CountsItsOwnChunks(MoriEpIntranodeRouter):
    """Sits out the rounds for which it has no tokens."""

    def dispatch(self, tokens, size, out):
        return super().dispatch(tokens, size, out) if len(out) else mock.Mock(results=out, out=out)

    def combine(self, handle):
        if len(handle.out):
            super().combine(handle)


def test_counting_chunks_from_the_local_batch_hangs_until_the_watchdog_ends_it():
    busy, _ = run(CountsItsOwnChunks)
    assert (busy.value, busy.error, busy.exit_code) == (None, None, 1)


class CombinesTheReceivedIds(MoriEpIntranodeRouter):
    def combine(self, handle):
        super().combine(replace(handle, ids=handle.rows.ids))


def test_combining_with_the_received_ids_fails():
    assert_raises_everywhere(run(CombinesTheReceivedIds), "not dispatch()'s returned out_idx")


class CombinesTheReceivedIdsCutToShape(MoriEpInternodeRouter):
    def combine(self, handle):
        super().combine(replace(handle, ids=handle.rows.ids[: len(handle.ids)]))


def test_across_nodes_the_received_ids_fail_even_in_the_right_shape():
    outcomes = run(CombinesTheReceivedIdsCutToShape, (4, 4), **TWO_NODES)
    assert_raises_everywhere(outcomes, "the ids that dispatch got")


class SendsForeignSlotsToItsFirstExpert(MoriEpIntranodeRouter):
    def dispatch(self, tokens, size, out):
        handle, local = super().dispatch(tokens, size, out), self.case.placement.local
        rows = handle.rows
        mine = (rows.ids >= local.start) & (rows.ids < local.stop)
        return replace(handle, rows=rows._replace(ids=rows.ids.where(mine, local.start), weights=rows.weights * mine))


def test_running_foreign_slots_through_the_first_expert_at_zero_weight_erases_real_results():
    assert_silently_wrong(run(SendsForeignSlotsToItsFirstExpert))


class ReadsTheCountOnTheHost(MoriEpIntranodeRouter):
    def dispatch(self, tokens, size, out):
        handle = super().dispatch(tokens, size, out)
        return replace(handle, results=handle.results[: handle.rows.count.item()])


def test_reading_the_count_on_the_host_fails():
    assert_raises_everywhere(run(ReadsTheCountOnTheHost), "read the device")


class LogsEveryRound(MoriEpIntranodeRouter):
    def dispatch(self, tokens, size, out):
        logging.getLogger(__name__).info("dispatching")
        return super().dispatch(tokens, size, out)


def test_logging_every_round_fails():
    assert_raises_everywhere(run(LogsEveryRound), "logged")


class LeavesIdsInt64(MoriEpIntranodeRouter):
    def __init__(self, *args):
        super().__init__(*args)
        pack = self._packing.pack
        self._packing.pack = lambda tokens, tag: (*pack(tokens, tag)[:2], tokens.ids.long())


class LeavesResultsInItsOwnMemory(MoriEpIntranodeRouter):
    def dispatch(self, tokens, size, out):
        handle = super().dispatch(tokens, size, out)
        return replace(handle, results=torch.zeros_like(handle.results))


@pytest.mark.parametrize("router", [LeavesIdsInt64, LeavesResultsInItsOwnMemory])
def test_raw_pointers_forgive_nothing(router):
    assert_silently_wrong(run(router))


def test_a_planted_undersized_buffer_is_silently_wrong():
    assert_silently_wrong(run(MoriEpIntranodeRouter, undersized=8))


class LeavesEightGpusPerNode(MoriEpIntranodeRouter):
    def __init__(self, *args):
        op_config = Buffers.op_config
        with mock.patch.object(Buffers, "op_config", lambda buffers: replace(op_config(buffers), gpu_per_node=8)):
            super().__init__(*args)


def test_the_default_gpu_per_node_aborts_two_ranks():
    assert [outcome.exit_code for outcome in run(LeavesEightGpusPerNode)] == [134, 134]
