"""How far a result may be from the right one, and what is said when it is further."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from rtp_llm_mori.case import Case
from rtp_llm_mori.executors.aiter import RocmExpertsFp4PerGroup
from rtp_llm_mori.formats import Format, Quantization
from rtp_llm_mori.strategy import Strategy

T = TypeVar("T")

# Well above what the coarsest rounding of activations does to the worst row. A lost row is off by 1.
_FP8, _FP4 = 0.12, 0.5
_LIMITS = {Format.FP32: 1e-4, Format.FP16: 4e-3, Format.FP8_BLOCK: _FP8, Format.FP8_CHANNEL: _FP8}
_BF16 = 0.025


class Finding(NamedTuple):
    """The worst that one rank saw."""

    error: float
    what: str
    is_first_hand: bool = True  # and not the echo of another rank's failure


@dataclass(frozen=True)
class Outcome:
    format: str
    strategy: str
    capacity: int  # max_tokens_per_rank
    error: float | None  # None for NaN, an infinity or an exception
    limit: float
    failure: str | None

    @classmethod
    def of(cls, case: Case, strategy: Strategy, findings: list[Finding], limit: float) -> "Outcome":
        """`findings` has one for each rank."""
        rank, worst = max(enumerate(findings), key=lambda each: (each[1].error, each[1].is_first_hand))
        failure = None if worst.error <= limit else f"rank {rank}: {worst.what}"
        error = worst.error if math.isfinite(worst.error) else None
        return cls(case.format.value, str(strategy), case.config.max_tokens_per_rank, error, limit, failure)


def error_limit(case: Case, strategy: Strategy) -> float:
    """For `row_errors`."""
    roundings = {strategy.executor.input_quantization(case), strategy.wire and strategy.wire.quantization} - {None}
    if Quantization.MXFP4 in roundings or strategy.executor is RocmExpertsFp4PerGroup:
        return _FP4
    return _FP8 if roundings else _LIMITS.get(case.format, _BF16)


def from_all_ranks(mine: T) -> list[T]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone
