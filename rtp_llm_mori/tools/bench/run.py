"""Planning a run's cases, having workers fill their rows, and writing the folder."""

import hashlib
import logging
import math
import shlex
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import torch.distributed as dist
from tqdm import tqdm

from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.measure.routing import RecordedLoad, Routing
from rtp_llm_mori.strategy.tuning_file import read_entries
from rtp_llm_mori.tools.bench import exports
from rtp_llm_mori.tools.bench.supervisor import Launch, one_worker
from rtp_llm_mori.tools.bench.table import BENCH_TABLE, LIMIT, OK, PENDING, TABLE_NAME, UNEXPECTED, BenchCase, Row
from rtp_llm_mori.tools.store import Store
from rtp_llm_mori.utils.json_file import locked

_log = logging.getLogger(__name__)

MAX_CASES = 20_000  # in one run


def planned_cases(
    problems: Sequence[Problem],
    routings: Sequence[Routing],
    timings: Sequence[str] | None,
    token_counts: Sequence[int],
    ep_size: int,
    device: str,
) -> list[BenchCase]:
    skews_and_loads = [(None, it) if isinstance(it, RecordedLoad) else (it, None) for it in routings]
    axes = (problems, skews_and_loads, timings or ["graph" if device == "cuda" else "eager"], sorted(token_counts))
    if (count := math.prod(map(len, axes))) > MAX_CASES:
        raise ValueError(f"these flags make {count} cases, and a run takes at most {MAX_CASES}; split them")
    digest = cache(_digest)
    cases = [
        BenchCase(problem, ep_size, tokens, skew, timing, device, digest(*_files(problem)), load)
        for problem, (skew, load), timing, tokens in product(*axes)
    ]
    return list({case.identity: case for case in cases}.values())


def failed_cases(source: Path, folder: Path) -> list[BenchCase]:
    if source.resolve() == folder.resolve():
        raise ValueError(f"--replay and --out are both {source}; replay into another folder, to keep the record")
    if not (source / TABLE_NAME).is_file():
        raise FileNotFoundError(f"--replay is {source}, which has no {TABLE_NAME}; name a folder that bench wrote")
    failed = [row.case for row in BENCH_TABLE.read(source / TABLE_NAME) if row.status in (LIMIT, UNEXPECTED)]
    if not failed:
        raise ValueError(f"no case in {source} failed, so there is nothing to replay")
    digest = cache(_digest)
    return [replace(case, tuning_digest=digest(*_files(case.problem))) for case in failed]


def run_bench(cases: Sequence[BenchCase], folder: Path, launch: Launch, stall_s: float, for_planner: bool) -> bool:
    """Returns whether some case was timed, and all the others are known limits."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [exports.CSV_NAME, exports.PLOT_NAME, *([exports.PLANNER_NAME] if for_planner else [])]
    with locked(folder / TABLE_NAME):
        table = Store(BENCH_TABLE, folder / TABLE_NAME, lambda row: row.case.identity)
        for name in names:
            exports.require_ours(folder / name, table.entries.values())
        table.add(Row(case) for case in cases if case.identity not in table.entries)
        try:
            _fill(table, cases, launch, stall_s)
        finally:
            if left := _pending(table, cases):
                _log.info(f"{len(left)} of {len(cases)} cases are pending; run the same command again to resume")
            table.save()
            everything = list(table.entries.values())
            exports.write_csv(everything, folder / exports.CSV_NAME)
        rows = [table.entries[case.identity] for case in cases]
        print(exports.as_text(rows))
        exports.write_plot(everything, folder / exports.PLOT_NAME)
        _log.info(f"{folder} has {TABLE_NAME}, {exports.CSV_NAME} and {exports.PLOT_NAME}")
        if for_planner:
            count = exports.write_for_planner(everything, folder / exports.PLANNER_NAME)
            _log.info(f"{folder / exports.PLANNER_NAME} has {count} of the folder's {len(everything)} rows")
    statuses = {row.status for row in rows}
    if UNEXPECTED in statuses:
        _log.info(f"To try the failed cases again: rtp-llm-mori bench --replay {shlex.quote(str(folder))} --out NEW")
    return statuses - {LIMIT} == {OK}


def _files(problem: Problem) -> tuple[str, str]:
    return problem.config.tuning_file, problem.config.placement_file


def _digest(tuning_file: str, placement_file: str) -> str:
    """So that a file which changed makes a new case."""
    content = repr(read_entries(tuning_file)).encode() if tuning_file else b""
    if placement_file:
        if not (path := Path(placement_file).expanduser()).is_file():
            raise FileNotFoundError(f"placement_file is {path}, which is no file; pass one that `balance` wrote")
        content += path.read_bytes()
    return hashlib.sha256(content).hexdigest()[:12] if content else ""


def _pending(table: Store[Row], cases: Sequence[BenchCase]) -> list[BenchCase]:
    return [case for case in cases if table.entries[case.identity].status == PENDING]


def _fill(table: Store[Row], cases: Sequence[BenchCase], launch: Launch, stall_s: float) -> None:
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leave behind
    # torchrun's other processes join one worker, even if it has nothing to do, and cannot join a second.
    joined = dist.is_torchelastic_launched()
    kept = len(cases) - len(left := _pending(table, cases))
    earlier = f"; {kept} more are kept from an earlier run (another --out measures them anew)" if kept else ""
    _log.info(f"cases to run: {len(left)}{earlier}. If this is stopped, the same command resumes it.")
    # The bar waits for the first result, so that a worker's refusal to start has a line to itself.
    with tqdm(total=len(cases), initial=kept, unit="case", delay=1e-3) as progress:
        while left or joined:
            alike = [case for case in left if (case.ep_size, case.device) == (left[0].ep_size, left[0].device)]
            for row in one_worker(launch, alike, stall_s):
                table.add([row])
                progress.set_postfix_str(f"{row.case}: {row.status}", refresh=False)
                progress.update()
            before, left = len(left), _pending(table, left)
            if left and len(left) == before:
                raise ChildProcessError("the worker ended before its first case; fix the cause and run this again")
            if joined:
                return
