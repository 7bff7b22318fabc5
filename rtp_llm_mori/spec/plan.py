"""How a step is cut into rounds. It is computed from all ranks' counts, so it is the same on each."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rtp_llm_mori.utils.intmath import cdiv, round_up


class Round(NamedTuple):
    start: int  # each rank sends its tokens from here on
    size: int  # and at most this many
    expected_rows: int  # about how many all ranks send together; bucketed, since executors key caches by it


class Plan(NamedTuple):
    """Hashable, and equal for similar batches, so that hosts can key their graphs by it."""

    rounds: int
    tokens_per_rank: int  # the most that a rank may send in a call
    row_bound: int  # the most that a rank may receive in a round
    expected_rows: int  # about how many tokens all ranks hold together
    chunk_size: int

    def each_round(self) -> Iterator[Round]:
        return iter(_rounds_of(self))


@lru_cache(maxsize=1024)
def _rounds_of(plan: Plan) -> tuple[Round, ...]:
    rounds = []
    for start in range(0, plan.tokens_per_rank, plan.chunk_size):
        size = min(plan.chunk_size, plan.tokens_per_rank - start)
        share = cdiv(plan.expected_rows * size, plan.tokens_per_rank)
        rounds.append(Round(start, size, min(bucket(share), plan.row_bound)))
    return tuple(rounds)


def bucket(count: int) -> int:
    """Round up to three significant bits, which adds under a quarter: 8, 10, 12, 14, 16, 20, ..."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return round_up(count, unit)


@lru_cache(maxsize=1024)
def make_plan(counts: tuple[int, ...], chunk_size: int) -> Plan:
    full_rounds, rest = divmod(max(counts), chunk_size)
    tokens_per_rank = full_rounds * chunk_size + min(bucket(rest), chunk_size)
    row_bound = len(counts) * min(tokens_per_rank, chunk_size)
    expected_rows = min(bucket(sum(counts)), len(counts) * tokens_per_rank)
    return Plan(full_rounds + (rest > 0), tokens_per_rank, row_bound, expected_rows, chunk_size)
