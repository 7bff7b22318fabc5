"""The plan of a run and its results: one row for each case, from before it runs."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.measure.routing import RecordedLoad
from rtp_llm_mori.utils.json_file import StoredFormat

PENDING, OK, LIMIT, UNEXPECTED = STATUSES = ("pending", "ok", "known limit", "unexpected")
TIMINGS = ("graph", "eager")
TABLE_NAME = "results.json"


@dataclass(frozen=True)
class BenchCase:
    """All that is needed to run it again."""

    subject: Problem  # `problem`, by the name that tables store
    ep_size: int
    tokens: int  # on each rank
    skew: float | None  # None routes with the fake-balance op, unless there is a `load`
    timing: str  # graph or eager
    device: str  # cpu or cuda
    tuning_digest: str = ""  # of what the tuning file and the placement file hold
    load: RecordedLoad | None = None

    def __post_init__(self) -> None:
        if self.load:
            self.load.require_fit(self.problem.config)
        elif self.problem.options.get("placement_file"):
            raise ValueError("a placement suits one layer's load; pass --load_file and no --routing")
        if min(self.ep_size, self.tokens) < 1 or self.timing not in TIMINGS or self.device not in ("cpu", "cuda"):
            raise ValueError(
                f"no case has {self.tokens} tokens, {self.timing} timing and {self.ep_size} x {self.device}"
            )

    def __str__(self) -> str:
        return f"{self.problem} {self.routing} at {self.tokens} tokens"

    @property
    def problem(self) -> Problem:
        return self.subject

    @property
    def routing(self) -> str:
        if self.load:
            return str(self.load)
        return "balanced" if self.skew is None else f"skew_{self.skew:g}"

    @cached_property
    def identity(self) -> str:
        facts = asdict(self)
        facts["subject"]["options"].pop("timeout_s", None)
        return json.dumps(facts, sort_keys=True)


@dataclass(frozen=True)
class Measurement:
    """Times are the slowest rank's, and loads are counted from the ids that were sent."""

    total_us: float
    noise_us: float
    dispatch_us: float
    experts_us: float
    combine_us: float
    roofline_us: float  # of the experts
    bound: str  # memory or compute
    dispatch_gbps: float | None
    combine_gbps: float | None
    router: str
    executor: str
    wire: str
    settings: dict[str, Any]
    tuned: bool
    rounds: int
    busiest_rank_pairs: int
    mean_rank_pairs: float
    active_experts: int
    busiest_expert_tokens: int

    def __post_init__(self) -> None:
        if min(self.total_us, self.experts_us) <= 0:
            raise ValueError(
                f"total_us is {self.total_us} and experts_us is {self.experts_us}; a time must be positive"
            )


@dataclass(frozen=True)
class Row:
    case: BenchCase
    status: str = PENDING
    reason: str = ""
    measurement: Measurement | None = None
    origin: dict[str, Any] = field(default_factory=dict)  # the card, the libraries and the commit

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"status is {self.status!r}; it must be one of {', '.join(STATUSES)}")


BENCH_TABLE = StoredFormat("bench table", 1, Row)
