"""The plan of a run and its results: one row for each case, from before it runs."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.utils.json_file import StoredFormat

PENDING, OK, LIMIT, UNEXPECTED = STATUSES = ("pending", "ok", "known limit", "unexpected")
TABLE_NAME = "results.json"


@dataclass(frozen=True)
class BenchCase:
    """All that is needed to run it again."""

    subject: Problem  # `problem`, by the name that tables store
    ep_size: int
    tokens: int  # on each rank
    skew: float | None  # None routes with the fake-balance op
    timing: str  # graph or eager
    device: str  # cpu or cuda
    tuning_digest: str = ""  # of the tuning file's contents

    def __str__(self) -> str:
        return f"{self.problem} {self.routing} at {self.tokens} tokens"

    @property
    def problem(self) -> Problem:
        return self.subject

    @property
    def routing(self) -> str:
        return "balanced" if self.skew is None else f"skew_{self.skew:g}"

    @property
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


class Table:
    """Saved whole after every change, so a kill at any moment loses no row and leaves no half of one."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / TABLE_NAME
        self._rows = {row.case.identity: row for row in BENCH_TABLE.read(self.path)} if self.path.exists() else {}

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def row(self, case: BenchCase) -> Row:
        return self._rows[case.identity]

    def plan(self, cases: Iterable[BenchCase]) -> None:
        for case in cases:
            self._rows.setdefault(case.identity, Row(case))
        BENCH_TABLE.write(self.path, self.rows)

    def record(self, row: Row) -> None:
        self._rows[row.case.identity] = row
        BENCH_TABLE.write(self.path, self.rows)
