"""Collect a performance table over shapes, formats, token counts and routing.

Dispatch, experts and combine are timed apart, after the result has been checked. The folder gets
results.json, results.csv and results.png. The same command resumes a run that was stopped.
"""

from __future__ import annotations

import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from rtp_llm_mori.cli.console import report, show_log
from rtp_llm_mori.cli.flags import NOT_FOR_BENCH, given_fields, spellings
from rtp_llm_mori.cli.launch import on_ranks, ranks_and_device, under_torchrun
from rtp_llm_mori.cli.problem_flags import (
    MAX_SECONDS,
    MAX_TOKENS,
    add_problem_flags,
    is_first_process,
    loads,
    problems,
    quiet_factories,
    up_to,
)

if TYPE_CHECKING:
    import torch

    from rtp_llm_mori.tools.bench.table import BenchCase

SKEWED, MAX_SKEW = 1.0, 100


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write or add to")
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=up_to(MAX_TOKENS),
        default=[1, 16, 128, 1024, 4096],
        metavar="N",
        help="on each rank",
    )
    parser.add_argument(
        "--routing",
        nargs="+",
        type=_routing,
        metavar="balanced|skewed|SPREAD",
        help=f"SPREAD: of the experts' popularity, in logits; skewed is {SKEWED:g} (default: both, or --load_file)",
    )
    parser.add_argument(
        "--timing", nargs="+", type=str.lower, choices=("graph", "eager"), help="default: graph on a GPU, else eager"
    )
    parser.add_argument(
        *spellings("stall_s"),
        type=up_to(MAX_SECONDS),
        default=600,
        help="seconds that one case may take (default: 600)",
    )
    parser.add_argument("--replay", type=Path, metavar="DIR", help="run this folder's failed cases, as recorded")
    parser.add_argument("--aiconfigurator", action="store_true", help="also write moe_perf.csv, in its columns")
    add_problem_flags(parser, NOT_FOR_BENCH)


def run(args: Namespace) -> int:
    from rtp_llm_mori.tools.bench.run import failed_cases, planned_cases, run_bench
    from rtp_llm_mori.tools.bench.supervisor import one_worker

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # as orderly a stop as Ctrl-C
    if not is_first_process():
        # The first process hands out the cases, and reports.
        list(one_worker(partial(_launch, args), [], 2 * args.stall_s))
        return 0
    folder = args.out.expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"--out is {folder}, a file; name a folder")
    planning = (args.model, args.shape, args.format, args.ep_size, args.timing, args.routing, args.load_file)
    if args.replay and (any(planning) or given_fields(args)):
        raise ValueError("--replay runs its cases as they were recorded; drop the layer's shape and options")
    if args.replay:
        cases = failed_cases(args.replay.expanduser(), folder)
    else:
        ep_size, device = ranks_and_device(args)
        routings = [*(args.routing or ()), *loads(args, ep_size)] or [None, SKEWED]
        cases = planned_cases(problems(args, NOT_FOR_BENCH), routings, args.timing, args.tokens, ep_size, device)
    return int(not run_bench(cases, folder, partial(_launch, args), args.stall_s, args.aiconfigurator))


def _launch(args: Namespace, cases: Sequence[BenchCase], sender: Connection) -> int:
    show_log()
    if cases:
        args.ep_size, args.device = cases[0].ep_size, cases[0].device
    try:
        return on_ranks(partial(_work, cases, sender), args)
    except Exception as error:
        report(error)
        return 1


def _work(cases: Sequence[BenchCase], sender: Connection, args: Namespace, device: torch.device) -> int:
    import torch.distributed as dist

    from rtp_llm_mori.measure.gpu_busy import require_idle
    from rtp_llm_mori.tools.bench.worker import run_cases

    quiet_factories()
    if not args.allow_busy:
        require_idle(device)
    everyone = [cases] * dist.get_world_size()
    dist.all_gather_object(everyone, cases)
    reports = dist.get_rank() == 0 or under_torchrun()
    return int(not run_cases(everyone[0], device, sender.send if reports else lambda _: None))


def _routing(text: str) -> float | None:
    named = {"balanced": None, "skewed": SKEWED}
    if text.lower() in named:
        return named[text.lower()]
    with suppress(ValueError):
        if 0 <= float(text) <= MAX_SKEW:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not balanced, skewed or a number from 0 to {MAX_SKEW}")
