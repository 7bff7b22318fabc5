"""Collect a performance table over shapes, formats, token counts and routing.

Dispatch, experts and combine are timed apart, after the result has been checked. The folder gets
results.json, results.csv and results.png. The same command resumes a run that was stopped.
"""

import hashlib
import logging
import math
import signal
import sys
import threading
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from rtp_llm_mori.cli.console import report, show_log
from rtp_llm_mori.cli.flags import given_fields, spellings
from rtp_llm_mori.cli.launch import on_ranks, ranks_and_device
from rtp_llm_mori.cli.problem_flags import add_subject_flags, is_first_process, positive, problems, quiet_factories
from rtp_llm_mori.measure.gpu_busy import require_idle
from rtp_llm_mori.strategy.tuning_file import read_entries
from rtp_llm_mori.tools.bench import exports, plot
from rtp_llm_mori.tools.bench.supervisor import one_worker
from rtp_llm_mori.tools.bench.table import BENCH_TABLE, LIMIT, OK, PENDING, TABLE_NAME, UNEXPECTED, BenchCase, Table
from rtp_llm_mori.tools.bench.worker import run_cases
from rtp_llm_mori.utils.json_file import locked

_log = logging.getLogger(__name__)

SKEWED = 1.0


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write or add to")
    parser.add_argument(
        "--tokens", nargs="+", type=positive, default=[1, 16, 128, 1024, 4096], metavar="N", help="on each rank"
    )
    parser.add_argument(
        "--routing",
        nargs="+",
        type=_routing,
        default=[None, SKEWED],
        metavar="balanced|skewed|SPREAD",
        help=f"SPREAD is that of the experts' popularity in logits; skewed is {SKEWED:g} (default: balanced skewed)",
    )
    parser.add_argument(
        "--timing", nargs="+", type=str.lower, choices=("graph", "eager"), help="default: graph on a GPU, else eager"
    )
    parser.add_argument(
        *spellings("stall_s"), type=positive, default=600, help="seconds that one case may take (default: 600)"
    )
    parser.add_argument("--replay", type=Path, metavar="DIR", help="run this folder's failed cases, as recorded")
    parser.add_argument("--aiconfigurator", action="store_true", help="also write moe_perf.csv, in its columns")
    add_subject_flags(parser)


def run(args: Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # as orderly a stop as Ctrl-C
    if not is_first_process():
        # The first process hands out the cases, and reports.
        list(one_worker(partial(_launch, args), [], 2 * args.stall_s))
        return 0
    folder = args.out.expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"--out is {folder}, a file; name a folder")
    if args.replay and any((args.model, args.shape, args.format, args.ep_size, args.timing, given_fields(args))):
        raise ValueError("--replay runs its cases as they were recorded; drop the layer's shape and options")
    cases = _failed_cases(args.replay.expanduser(), folder) if args.replay else _planned_cases(args)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / TABLE_NAME):
        table = Table(folder)
        table.plan(cases)
        try:
            _fill(table, cases, args)
        finally:
            exports.write_csv(table.rows, folder / "results.csv")
        plot.draw(table.rows, folder / "results.png")
        rows = [table.row(case) for case in cases]
        print(exports.as_text(rows))
        _log.info(f"{folder} has results.json, results.csv and results.png")
        if args.aiconfigurator:
            count = exports.write_for_planner(table.rows, folder / "moe_perf.csv")
            _log.info(f"{folder / 'moe_perf.csv'} has {count} of the folder's {len(table.rows)} rows")
    statuses = {row.status for row in rows}
    if PENDING in statuses:
        _log.info("Run the same command again for the pending cases.")
    return int(statuses - {LIMIT} != {OK})


def _planned_cases(args: Namespace) -> list[BenchCase]:
    ep_size, device = ranks_and_device(args)
    timings = args.timing or ["graph" if device == "cuda" else "eager"]
    axes = product(problems(args), args.routing, timings, sorted(args.tokens))
    cases = [
        BenchCase(subject, ep_size, tokens, skew, timing, device, _digest(subject.config.tuning_file))
        for subject, skew, timing, tokens in axes
    ]
    return list({case.identity: case for case in cases}.values())


def _failed_cases(source: Path, folder: Path) -> list[BenchCase]:
    if source.resolve() == folder.resolve():
        raise ValueError(f"--replay and --out are both {source}; replay into another folder, to keep the record")
    if not (source / TABLE_NAME).is_file():
        raise FileNotFoundError(f"--replay is {source}, which has no {TABLE_NAME}; name a folder that bench wrote")
    failed = [row.case for row in BENCH_TABLE.read(source / TABLE_NAME) if row.status in (LIMIT, UNEXPECTED)]
    if not failed:
        raise ValueError(f"no case in {source} failed, so there is nothing to replay")
    return [replace(case, tuning_digest=_digest(case.subject.config.tuning_file)) for case in failed]


def _digest(tuning_file: str) -> str:
    return tuning_file and hashlib.sha256(repr(read_entries(tuning_file)).encode()).hexdigest()[:12]


def _fill(table: Table, cases: Sequence[BenchCase], args: Namespace) -> None:
    from tqdm import tqdm

    def pending() -> list[BenchCase]:
        return [case for case in cases if table.row(case).status == PENDING]

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leave behind
    # torchrun's other processes join one worker, even if it has nothing to do, and cannot join a second.
    joined = dist.is_torchelastic_launched()
    kept = len(cases) - len(pending())
    _log.info(f"cases to run: {len(cases) - kept}" + f"; {kept} more are kept from an earlier run" * bool(kept))
    # The bar waits for the first result, so that a worker's refusal to start has a line to itself.
    with tqdm(total=len(cases), initial=kept, unit="case", delay=1e-3) as progress:
        while (left := pending()) or joined:
            alike = [case for case in left if (case.ep_size, case.device) == (left[0].ep_size, left[0].device)]
            for row in one_worker(partial(_launch, args), alike, args.stall_s):
                table.record(row)
                progress.set_postfix_str(f"{row.case}: {row.status}", refresh=False)
                progress.update()
            if left and pending() == left:
                raise ChildProcessError("the worker ended before its first case; mend the cause and run this again")
            if joined:
                return


def _launch(args: Namespace, cases: Sequence[BenchCase], outlet: Connection) -> int:
    show_log()
    if cases:
        args.ep_size, args.device = cases[0].ep_size, cases[0].device
    try:
        return on_ranks(partial(_work, cases, outlet), args)
    except Exception as error:
        report(error)
        return 1


def _work(cases: Sequence[BenchCase], outlet: Connection, args: Namespace, device: torch.device) -> int:
    quiet_factories()
    if not args.allow_busy:
        require_idle(device)
    everyone = [cases] * dist.get_world_size()
    dist.all_gather_object(everyone, cases)
    speaks = dist.get_rank() == 0 or dist.is_torchelastic_launched()
    return int(not run_cases(everyone[0], device, outlet.send if speaks else lambda _: None))


def _routing(text: str) -> float | None:
    named = {"balanced": None, "skewed": SKEWED}
    if text.lower() in named:
        return named[text.lower()]
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not balanced, skewed or a number from 0")
