"""Planning a run's cases, having workers fill their rows, and writing the folder."""

import hashlib
import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch.distributed as dist
from tqdm import tqdm

from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.strategy.tuning_file import read_entries
from rtp_llm_mori.tools.bench import exports, plot
from rtp_llm_mori.tools.bench.supervisor import Launch, one_worker
from rtp_llm_mori.tools.bench.table import BENCH_TABLE, LIMIT, OK, PENDING, TABLE_NAME, UNEXPECTED, BenchCase, Table
from rtp_llm_mori.utils.json_file import locked

_log = logging.getLogger(__name__)


def planned_cases(
    problems: Iterable[Problem],
    skews: Iterable[float | None],
    timings: Sequence[str] | None,
    token_counts: Iterable[int],
    ep_size: int,
    device: str,
) -> list[BenchCase]:
    axes = product(problems, skews, timings or ["graph" if device == "cuda" else "eager"], sorted(token_counts))
    cases = [
        BenchCase(problem, ep_size, tokens, skew, timing, device, _digest(problem.config.tuning_file))
        for problem, skew, timing, tokens in axes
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
    return [replace(case, tuning_digest=_digest(case.problem.config.tuning_file)) for case in failed]


def run_bench(cases: Sequence[BenchCase], folder: Path, launch: Launch, stall_s: float, for_planner: bool) -> bool:
    """Returns whether some case was timed, and all the others are known limits."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / TABLE_NAME):
        table = Table(folder)
        table.plan(cases)
        try:
            _fill(table, cases, launch, stall_s)
        finally:
            exports.write_csv(table.rows, folder / "results.csv")
        plot.draw(table.rows, folder / "results.png")
        rows = [table.row(case) for case in cases]
        print(exports.as_text(rows))
        _log.info(f"{folder} has results.json, results.csv and results.png")
        if for_planner:
            count = exports.write_for_planner(table.rows, folder / "moe_perf.csv")
            _log.info(f"{folder / 'moe_perf.csv'} has {count} of the folder's {len(table.rows)} rows")
    statuses = {row.status for row in rows}
    if PENDING in statuses:
        _log.info("Run the same command again for the pending cases.")
    return statuses - {LIMIT} == {OK}


def _digest(tuning_file: str) -> str:
    return tuning_file and hashlib.sha256(repr(read_entries(tuning_file)).encode()).hexdigest()[:12]


def _fill(table: Table, cases: Sequence[BenchCase], launch: Launch, stall_s: float) -> None:
    def pending() -> list[BenchCase]:
        return [case for case in cases if table.row(case).status == PENDING]

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leave behind
    # torchrun's other processes join one worker, even if it has nothing to do, and cannot join a second.
    joined = dist.is_torchelastic_launched()
    kept = len(cases) - len(pending())
    _log.info(f"cases to run: {len(cases) - kept}" + (f"; {kept} more are kept from an earlier run" if kept else ""))
    # The bar waits for the first result, so that a worker's refusal to start has a line to itself.
    with tqdm(total=len(cases), initial=kept, unit="case", delay=1e-3) as progress:
        while (left := pending()) or joined:
            alike = [case for case in left if (case.ep_size, case.device) == (left[0].ep_size, left[0].device)]
            for row in one_worker(launch, alike, stall_s):
                table.record(row)
                progress.set_postfix_str(f"{row.case}: {row.status}", refresh=False)
                progress.update()
            if left and pending() == left:
                raise ChildProcessError("the worker ended before its first case; fix the cause and run this again")
            if joined:
                return
