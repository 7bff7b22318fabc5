"""One trial's result over all ranks."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from rtp_llm_mori.measure.verify import Finding
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    format: str
    strategy: str
    capacity: int  # max_tokens_per_rank
    error: float | None  # None for NaN, an infinity or an exception
    limit: float
    failure: str | None
    median_error: float | None = None  # only for our own kernels, whose reference rounds as they do
    feature: str = ""

    @classmethod
    def of(cls, case: LayerSpec, strategy: Strategy, findings: list[Finding]) -> "Outcome":
        """`findings` has one for each rank."""
        rank, worst = max(enumerate(findings), key=lambda it: (bool(it[1].failure), it[1].error, it[1].is_first_hand))
        return cls(
            case.format.name,
            str(strategy),
            case.config.max_tokens_per_rank,
            worst.error if math.isfinite(worst.error) else None,
            worst.limit,
            worst.failure and f"rank {rank}: {worst.failure}",
            max((it.median_error for it in findings if it.median_error is not None), default=None),
        )


def from_all_ranks(mine: T) -> list[T]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone
