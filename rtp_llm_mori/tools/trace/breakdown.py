"""Where a trace's GPU time went."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache

from rtp_llm_mori.tools.trace.classify import EXPERTS, ROUTING, kernel_kind, launcher_kind, operator_kind, placed
from rtp_llm_mori.tools.trace.reader import KERNEL, LAUNCH, Event

# A kernel, its launch and the operators around that may lie anywhere in the file, so they meet on disk.
_TABLES = """
    CREATE TABLE kernels (stream, start, length, name, launch);
    CREATE TABLE calls (thread, start, stop, kind, launch, is_replay);
    CREATE TABLE launches (id PRIMARY KEY, kind, is_replay) WITHOUT ROWID;
"""
_CALLS = "SELECT * FROM calls ORDER BY thread, start, launch"  # an operator, whose launch is null, comes first
_KERNELS = """
    SELECT k.stream, k.start, k.length, k.name, l.kind, l.is_replay
    FROM kernels k LEFT JOIN launches l ON l.id = k.launch ORDER BY k.stream, k.start
"""


@dataclass
class Breakdown:
    """Microseconds, by kind and by kernel name."""

    kinds: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    kernels: int = 0
    replayed: int = 0  # of those, from graphs

    def us(self, *kinds: str) -> float:
        return sum(sum(self.kinds[kind].values()) for kind in kinds or self.kinds)

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Breakdown":
        with closing(sqlite3.connect("")) as database:  # a temporary file
            database.executescript(_TABLES)
            names = _store(events, database)
            database.executemany("REPLACE INTO launches VALUES (?, ?, ?)", _launches(database))
            times: dict[tuple[str, str | None, bool], float] = defaultdict(float)
            counts, last_stream, busy_until = Counter[bool](), None, 0.0
            for stream, start, length, name, launcher, is_replay in database.execute(_KERNELS):
                # A kernel that starts early, to wait for the one before it, is not yet working.
                waiting = min(max(busy_until - start, 0), length) if stream == last_stream else 0
                busy_until = max(busy_until, start + length) if stream == last_stream else start + length
                times[names[name], launcher, bool(is_replay)] += length - waiting
                counts[bool(is_replay)] += 1
                last_stream = stream
        breakdown, by_name = cls(kernels=counts.total(), replayed=counts[True]), cache(kernel_kind)
        eager: dict[str, set[str]] = defaultdict(set)
        for name, launcher, is_replay in times:
            if not is_replay:
                eager[name].add(placed(launcher, by_name(name)))
        for (name, launcher, is_replay), us in times.items():
            # A graph hides its operators, so its kernel goes where the same one, launched eagerly, always went.
            if is_replay and launcher not in (ROUTING, EXPERTS):
                kind = next(iter(eager[name])) if len(eager[name]) == 1 else by_name(name)
            else:
                kind = placed(launcher, by_name(name))
            breakdown.kinds[kind][name] += us
        return breakdown


def _store(events: Iterable[Event], database: sqlite3.Connection) -> list[str]:
    """Returns the kernels' names, which the table holds by number since they run to thousands of characters."""
    numbers: dict[str, int] = {}
    add_call = "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)"
    for role, name, lane, start, length, launch in events:
        if role == KERNEL:
            row = (lane, start, length, numbers.setdefault(name, len(numbers)), launch)
            database.execute("INSERT INTO kernels VALUES (?, ?, ?, ?, ?)", row)
        elif role == LAUNCH:
            if launch is not None:
                database.execute(add_call, (lane, start, None, None, launch, "GraphLaunch" in name))
        elif kind := operator_kind(name):
            database.execute(add_call, (lane, start, start + length, kind, None, None))
    return list(numbers)


def _launches(database: sqlite3.Connection) -> Iterator[tuple[str, str | None, bool]]:
    """Each launch, with what the operators that its thread was in make of it."""
    ends: dict[str, float] = {}  # of the operators so far, the latest of each kind
    last_thread = None
    for thread, start, stop, kind, launch, is_replay in database.execute(_CALLS):
        if thread != last_thread:
            ends, last_thread = {}, thread
        if launch is None:
            ends[kind] = max(stop, ends.get(kind, stop))
        else:
            yield launch, launcher_kind(kind for kind, end in ends.items() if end >= start), is_replay
