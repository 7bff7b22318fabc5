"""How far a result may be from the right one, and what is said when it is further."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy

T = TypeVar("T")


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
    def of(cls, case: LayerSpec, strategy: Strategy, findings: list[Finding], limit: float) -> "Outcome":
        """`findings` has one for each rank."""
        rank, worst = max(enumerate(findings), key=lambda each: (each[1].error, each[1].is_first_hand))
        failure = None if worst.error <= limit else f"rank {rank}: {worst.what}"
        error = worst.error if math.isfinite(worst.error) else None
        return cls(case.format.name, str(strategy), case.config.max_tokens_per_rank, error, limit, failure)


def from_all_ranks(mine: T) -> list[T]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone
