"""Inputs on which other expert-parallel layers have gone wrong, with answers that are exact.

Token n holds v = 2^(n mod 8), and expert e returns (e + 1) v in every column.
"""

import time

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import ExpertWeights, FusedMoeFactory
from tests.ranks import run_ranks
from tests.reference import shard
from tests.rigs import every_rig

OUTER, INNER = [0, 3], [1, 2]  # with weights 0.75 and 0.25, these give 1.75 v and 2.25 v


def probe_weights(config, format):
    experts, hidden, inner = config.expert_num, config.hidden_size, config.intermediate_size
    gate_up, down = torch.zeros(experts, 2 * inner, hidden), torch.zeros(experts, hidden, inner)
    gate_up[:, inner - 1, 0], gate_up[:, -1, -1] = 32, 1 / 32
    down[:, :, -1] = torch.arange(1, experts + 1)[:, None]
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

    def gains(self, counts, ids):
        """Each token's output over its v, which must be the same in every column."""
        rank = dist.get_rank()
        v = 2.0 ** (torch.arange(counts[rank]).add(sum(counts[:rank])) % 8)
        x = torch.zeros(len(v), self.config.hidden_size, dtype=torch.bfloat16)
        x[:, 0], x[:, -1] = 1, v
        ids = torch.tensor(ids, dtype=torch.int64).view(-1, 2).expand(len(v), 2)
        out = self.moe(*(part.to(self.device) for part in (x, torch.tensor([0.75, 0.25]).expand(len(v), 2), ids)))
        return lambda: _uniform(out.cpu() / v[:, None])


def _uniform(rows):
    assert rows.eq(rows[:, :1]).all()
    return rows[:, 0].tolist()


def exact_formats(rig):
    return [format for format in ("bf16", "mxfp4") if format in rig.formats]


def run_probe(rig, size, scenario):
    if "bf16" not in rig.formats:
        pytest.skip("the exact answers need BF16 activations")
    run_ranks(size, scenario, rig)


def every_capacity(rig):
    device = rig.start()
    for capacity in (256, 64, 33, 32, 31, 1):
        with Probe(rig, device, max_tokens_per_rank=capacity) as probe:
            assert probe.gains([32, 32], OUTER)() == [1.75] * 32


@every_rig(sizes=(2,))
def test_a_small_capacity_loses_no_token(rig, size):
    run_probe(rig, size, every_capacity)


def slow_reader(rig):
    with Probe(rig, rig.start(), max_tokens_per_rank=2) as probe:
        run = probe.moe.executor.run
        probe.moe.executor.run = lambda *args: (time.sleep(0.002 * dist.get_rank()), run(*args))
        calls = [probe.gains([4, 4], INNER if call % 2 else OUTER) for call in range(58)]
    assert [read() for read in calls] == [[1.75] * 4, [2.25] * 4] * 29


@every_rig(sizes=(2,))
def test_a_fast_rank_overwrites_nothing_that_a_slow_one_has_yet_to_read(rig, size):
    run_probe(rig, size, slow_reader)


def crossing_ids(rig):
    odd = dist.get_rank() % 2
    with Probe(rig, rig.start(), max_tokens_per_rank=4) as probe:
        assert probe.gains([2] * 4, [2, 3] if odd else [0, 1])() == [3.25 if odd else 1.25] * 2


@every_rig(sizes=(4,))
def test_combine_follows_the_senders_ids_and_not_those_received(rig, size):
    run_probe(rig, size, crossing_ids)


def empty_and_repeated_slots(rig):
    device, sends = rig.start(), dist.get_rank() == 0
    for format in exact_formats(rig):
        with Probe(rig, device, format, max_tokens_per_rank=4) as probe:
            assert probe.gains([4, 0], [[3, -1], [-1, -1], [-1, 0], [2, 2]] * sends)() == [3, 0, 0.25, 3] * sends
            assert probe.gains([1, 1], [2, 3])() == [3.25]


@every_rig(sizes=(2,))
def test_negative_ids_add_nothing_and_repeated_ids_add_up(rig, size):
    run_probe(rig, size, empty_and_repeated_slots)


def idle_ranks(rig):
    with Probe(rig, rig.start(), max_tokens_per_rank=4) as probe:
        for counts in ([9, 1, 0], [0, 0, 3], [0, 0, 0], [5, 5, 5]):
            assert probe.gains(counts, [0, 1])() == [1.25] * counts[dist.get_rank()]


@every_rig(sizes=(3,))
def test_ranks_that_send_nothing_still_serve_the_others(rig, size):
    run_probe(rig, size, idle_ranks)


def same_token_twice(rig):
    with Probe(rig, rig.start(), tp_size=2, max_tokens_per_rank=4) as probe:
        # Counts of 8 give both ranks the same values of v.
        assert probe.gains([8, 8], OUTER)() == [1.75] * 8


@every_rig(sizes=(2,))
def test_a_token_held_by_two_ranks_is_summed_once(rig, size):
    run_probe(rig, size, same_token_twice)


def awkward_widths(rig):
    device = rig.start()
    for format in exact_formats(rig):
        for inner in (384, 640) if "aiter" in rig.name else (384, 640, 704):
            with Probe(rig, device, format, intermediate_size=inner, max_tokens_per_rank=32) as probe:
                for tokens in (32, 1, 2, 15, 16, 17):
                    assert probe.gains([tokens], OUTER)() == [1.75] * tokens


@every_rig(sizes=(1,))
def test_widths_and_batches_that_fill_no_tile_read_no_padding(rig, size):
    run_probe(rig, size, awkward_widths)
