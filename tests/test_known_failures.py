"""Inputs on which other expert-parallel layers have gone wrong, with answers that are exact.

Token n holds v = 2^(n mod 8), and expert e returns (e + 1) v in every column.
"""

import time
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import ExpertWeights, FusedMoeFactory
from tests.ranks import run_ranks
from tests.reference import activation_dtype, random_weights, shard
from tests.rigs import every_rig

OUTER, INNER = [0, 3], [1, 2]  # with weights 0.75 and 0.25, these give 1.75 v and 2.25 v


def probe_weights(config, format):
    experts, hidden, inner = config.expert_num, config.hidden_size, config.intermediate_size
    gate_up, down = torch.zeros(experts, 2 * inner, hidden), torch.zeros(experts, hidden, inner)
    gate_up[:, inner - 1, 0], gate_up[:, -1, -1] = 32, 1 / 32
    down[:, :, -1] = torch.arange(1, experts + 1)[:, None]
    if format.startswith("fp8"):
        # Doubled codes under scales of a half, so that a scale which is dropped or misread shows.
        scales = random_weights(config, format).tensors()
        halves = (torch.full_like(scales[name], 0.5) for name in ("gate_up_scale", "down_scale"))
        return ExpertWeights(*((2 * part).to(torch.float8_e4m3fn) for part in (gate_up, down)), *halves)
    weights = ExpertWeights(gate_up.bfloat16(), down.bfloat16())
    return weights.to_mxfp4() if format == "mxfp4" else weights


class Probe:
    def __init__(self, rig, device, format="bf16", **fields):
        self.device, self.config = device, rig.config(expert_num=4, moe_k=2, **fields)
        self.factory = FusedMoeFactory(self.config)
        self.moe = self.factory.create(shard(probe_weights(self.config, format), self.factory.local_experts, device))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.factory.__exit__(*error)

    def batch(self, counts, ids, weights=(0.75, 0.25)):
        rank = dist.get_rank()
        x = torch.zeros(counts[rank], self.config.hidden_size, dtype=torch.bfloat16)
        x[:, 0], x[:, -1] = 1, 2.0 ** (torch.arange(len(x)).add(sum(counts[:rank])) % 8)
        routes = torch.tensor(weights), torch.tensor(ids, dtype=torch.int64).view(-1, 2)
        return [part.to(self.device) for part in (x, *(part.expand(len(x), 2).contiguous() for part in routes))]

    def gains(self, *args):
        """A function that reads each token's output over its v, which must be the same in every column."""
        x, *routes = self.batch(*args)
        out = self.moe(x, *routes)
        return lambda: _uniform((out.float() / x[:, -1:]).cpu())


def _uniform(rows):
    assert rows.eq(rows[:, :1]).all()
    return rows[:, 0].tolist()


def formats(rig):
    return [format for format in rig.formats if activation_dtype(format) == torch.bfloat16]


def about(gains, format):
    """Exactly these, unless FP8 activations round them."""
    return pytest.approx(gains, rel=0.02) if format.startswith("fp8") else gains


def every_capacity(rig):
    device = rig.start()
    for capacity in (256, 64, 33, 32, 31, 1):
        with Probe(rig, device, max_tokens_per_rank=capacity) as probe:
            assert probe.gains([32, 32], OUTER)() == [1.75] * 32


@every_rig(sizes=(2,))
def test_a_small_capacity_loses_no_token(rig, size):
    run_ranks(size, every_capacity, rig)


def huge_buffers(rig):
    device = rig.start()
    for capacity in (131072, 4096, 4):
        with Probe(rig, device, max_tokens_per_rank=capacity) as probe:
            assert probe.gains([3], OUTER)() == [1.75] * 3


@every_rig(sizes=(1,))
def test_a_few_rows_in_a_huge_buffer_are_not_lost(rig, size):
    run_ranks(size, huge_buffers, rig)


def traced(probe, counts):
    """How many tokens each dispatch sent. Each must have been combined before the next."""
    router, calls = probe.moe.router, mock.Mock()
    calls.dispatch.side_effect, calls.combine.side_effect = router.dispatch, router.combine
    with mock.patch.multiple(router, dispatch=calls.dispatch, combine=calls.combine):
        assert probe.gains(counts, OUTER)() == [1.75] * counts[dist.get_rank()]
    assert [call[0] for call in calls.mock_calls] == ["dispatch", "combine"] * calls.dispatch.call_count
    return [len(call.args[0].x) for call in calls.dispatch.mock_calls]


def chunked(rig, capacity, counts):
    with Probe(rig, rig.start(), max_tokens_per_rank=capacity) as probe:
        return traced(probe, counts)


@every_rig(sizes=(2,))
def test_a_batch_over_the_capacity_is_cut_and_each_chunk_finishes_before_the_next(rig, size):
    assert run_ranks(size, chunked, rig, 2, [16, 5]) == [[2] * 8, [2, 2, 1] + [0] * 5]


@every_rig(sizes=(3,))
def test_all_ranks_run_the_same_rounds_however_few_tokens_they_hold(rig, size):
    assert run_ranks(size, chunked, rig, 4, [9, 1, 0]) == [[4, 4, 1], [1, 0, 0], [0, 0, 0]]


def slow_reader(rig):
    with Probe(rig, rig.start(), max_tokens_per_rank=2) as probe:
        run = probe.moe.executor.run
        probe.moe.executor.run = lambda *args: (time.sleep(0.002 * dist.get_rank()), run(*args))
        calls = [probe.gains([4, 4], INNER if call % 2 else OUTER) for call in range(58)]
    assert [read() for read in calls] == [[1.75] * 4, [2.25] * 4] * 29


@every_rig(sizes=(2,))
def test_a_fast_rank_overwrites_nothing_that_a_slow_one_has_yet_to_read(rig, size):
    run_ranks(size, slow_reader, rig)


def crossing_ids(rig):
    odd = dist.get_rank() % 2
    with Probe(rig, rig.start(), max_tokens_per_rank=4) as probe:
        assert probe.gains([2] * 4, [2, 3] if odd else [0, 1])() == [3.25 if odd else 1.25] * 2


@every_rig(sizes=(4,))
def test_combine_follows_the_senders_ids_and_not_those_received(rig, size):
    run_ranks(size, crossing_ids, rig)


def empty_and_repeated_slots(rig):
    device, sends = rig.start(), dist.get_rank() == 0
    for format in sorted({"bf16", "mxfp4"}.intersection(rig.formats)):
        with Probe(rig, device, format, max_tokens_per_rank=4) as probe:
            ids = [[3, -1], [-1, -1], [-1, 0], [2, 2]] if sends else [2, 3]
            assert probe.gains([4, 1], ids)() == ([3, 0, 0.25, 3] if sends else [3.25])


@every_rig(sizes=(2,), slow=True)
def test_negative_ids_add_nothing_and_repeated_ids_add_up(rig, size):
    run_ranks(size, empty_and_repeated_slots, rig)


def idle_ranks(rig):
    device = rig.start()
    for format in ("bf16", "fp8_block"):  # FP8 tokens travel with scales, of which an idle rank has none
        with Probe(rig, device, format, max_tokens_per_rank=4, wire_format="fp8" if "8" in format else "none") as probe:
            for counts in ([0, 3], [0, 0], [2, 2]):
                assert probe.gains(counts, [0, 1])() == about([1.25] * counts[dist.get_rank()], format)


@every_rig(sizes=(2,))
def test_ranks_that_send_nothing_still_serve_the_others(rig, size):
    run_ranks(size, idle_ranks, rig)


def padded_batches(rig):
    device = rig.start()
    for format in formats(rig):
        with Probe(rig, device, format, max_tokens_per_rank=8) as probe:
            (x, weights, ids), outs = probe.batch([8], OUTER), []
            for fill in (0, torch.nan, torch.inf, 1e30):
                x[5:], weights[5:], ids[5:] = fill, fill, -1
                outs.append(probe.moe(x, weights, ids).cpu())
            assert all(torch.equal(out, outs[0]) for out in outs) and not outs[0][5:].any()
            assert _uniform(outs[0][:5] / x[:5, -1:].cpu()) == about([1.75] * 5, format)


@every_rig(sizes=(1,))
def test_whatever_fills_a_padded_batch_changes_no_bit_of_the_real_rows(rig, size):
    run_ranks(size, padded_batches, rig)


def scaled_routes(rig):
    with Probe(rig, rig.start(), max_tokens_per_rank=4) as probe:
        return probe.gains([1] * dist.get_world_size(), OUTER, (0.75 * 2.5, 0.25 * 2.5))()


@every_rig(sizes=(1, 2, 4), slow=True)
def test_the_hosts_routed_scale_counts_once_on_any_number_of_ranks(rig, size):
    assert run_ranks(size, scaled_routes, rig) == [[4.375]] * size


def same_token_twice(rig):
    with Probe(rig, rig.start(), tp_size=2, max_tokens_per_rank=4) as probe:
        # Counts of 8 give both ranks the same values of v.
        assert probe.gains([8, 8], OUTER)() == [1.75] * 8


@every_rig(sizes=(2,))
def test_a_token_held_by_two_ranks_is_summed_once(rig, size):
    run_ranks(size, same_token_twice, rig)


def awkward_widths(rig):
    device = rig.start()
    for format, inner in product(formats(rig), (384, 640, 704)):
        with Probe(rig, device, format, intermediate_size=inner, max_tokens_per_rank=32) as probe:
            for tokens in (32, 1, 2, 15, 16, 17) if inner == 704 else (32,):
                assert probe.gains([tokens], OUTER)() == about([1.75] * tokens, format)


@every_rig(sizes=(1,))
def test_widths_and_batches_that_fill_no_tile_read_no_padding(rig, size):
    run_ranks(size, awkward_widths, rig)


def reopened(rig):
    device, earlier = rig.start(), []
    for _ in range(2):
        with Probe(rig, device, max_tokens_per_rank=128) as probe:
            earlier += [probe.gains([16] * 4, ids) for ids in (OUTER, INNER)]
        probe.factory.close()
        with pytest.raises(RuntimeError, match="it was closed"):
            probe.gains([1] * 4, OUTER)
    assert [read() for read in earlier] == [[1.75] * 16, [2.25] * 16] * 2


@every_rig(sizes=(4,))
def test_closing_and_reopening_spoils_no_earlier_output_and_exits_cleanly(rig, size):
    run_ranks(size, reopened, rig)
