"""Where a trace's GPU time went."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from rtp_llm_mori.tools.trace.classify import COLLECTIVE, MARKS, PARTS, ROUTING, part_of

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")

# A kernel, its launch and the mark around that may lie anywhere in the file, so they meet on disk.
_TABLES = """
    CREATE TABLE kernels (stream, start, length, name, launch);
    CREATE TABLE launches (id PRIMARY KEY, thread, start, is_replay) WITHOUT ROWID;
    CREATE TABLE marks (thread, start, stop, part, PRIMARY KEY (thread, start)) WITHOUT ROWID;
"""
_KERNELS = """
    SELECT k.stream, k.start, k.length, k.name, l.is_replay, (
        SELECT CASE WHEN m.stop >= l.start THEN m.part END FROM marks m
        WHERE m.thread = l.thread AND m.start <= l.start ORDER BY m.start DESC LIMIT 1
    )
    FROM kernels k LEFT JOIN launches l ON l.id = k.launch ORDER BY k.stream, k.start
"""


@dataclass
class Breakdown:
    """Microseconds, by part and by kernel name."""

    parts: dict[str, dict[str, float]] = field(default_factory=lambda: {part: defaultdict(float) for part in PARTS})
    kernels: int = 0
    replayed: int = 0  # of those, from graphs

    def us(self, *parts: str) -> float:
        return sum(sum(self.parts[part].values()) for part in parts or PARTS)

    @classmethod
    def of(cls, events: Iterable[Any]) -> "Breakdown":
        with closing(sqlite3.connect("")) as database:  # a temporary file
            database.executescript(_TABLES)
            names = _store(events, database)
            times: dict[tuple[str, str | None, bool], float] = defaultdict(float)
            counts, last_stream, busy_until = Counter[bool](), None, 0.0
            for stream, start, length, name, is_replay, mark in database.execute(_KERNELS):
                # A kernel that starts early, to wait for the one before it, is not yet working.
                waiting = min(max(busy_until - start, 0), length) if stream == last_stream else 0
                busy_until = max(busy_until, start + length) if stream == last_stream else start + length
                times[names[name], mark, bool(is_replay)] += length - waiting
                counts[bool(is_replay)] += 1
                last_stream = stream
        breakdown = cls(kernels=counts.total(), replayed=counts[True])
        for (name, mark, is_replay), us in times.items():
            # A replayed collective is ours if the same one, launched eagerly, always was.
            always_ours = (name, ROUTING, False) in times and (name, None, False) not in times
            learnt = ROUTING if is_replay and always_ours and COLLECTIVE.search(name) else None
            breakdown.parts[mark or learnt or part_of(name)][name] += us
        return breakdown


def _store(events: Iterable[Any], database: sqlite3.Connection) -> list[str]:
    """Returns the kernels' names, which the table holds by number since they run to thousands of characters."""
    numbers: dict[str, int] = {}
    for position, event in enumerate(events, 1):
        try:
            if str(event.get("ph")).upper() != "X":
                continue
            kind, name = str(event.get("cat")).lower(), str(event.get("name"))
            if kind not in _ON_GPU and kind not in _LAUNCHES and (kind != "user_annotation" or name not in MARKS):
                continue
            thread, start, length = f"{event.get('pid')} {event.get('tid')}", float(event["ts"]), float(event["dur"])
            launch = str((event.get("args") or {}).get("correlation", -position))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"event {position} is not an object with numbers for ts and dur: {event!s:.200}") from None
        if kind in _ON_GPU:
            row = (thread, start, length, numbers.setdefault(name, len(numbers)), launch)
            database.execute("INSERT INTO kernels VALUES (?, ?, ?, ?, ?)", row)
        elif kind in _LAUNCHES:
            is_replay = "GraphLaunch" in name
            database.execute("REPLACE INTO launches VALUES (?, ?, ?, ?)", (launch, thread, start, is_replay))
        else:
            database.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", (thread, start, start + length, MARKS[name]))
    return list(numbers)
