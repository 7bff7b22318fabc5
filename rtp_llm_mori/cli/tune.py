"""Find the fastest router, executor and launch settings for a layer on this hardware.

Every candidate is checked against a float32 reference before its time counts. Pass the file that this
writes as --tuning_file. What the file already holds for this layer and machine is not measured again.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from rtp_llm_mori.cli.flags import spellings
from rtp_llm_mori.cli.launch import on_ranks
from rtp_llm_mori.cli.problem_flags import add_subject_flags, is_first_process, positive, problems, quiet_factories
from rtp_llm_mori.measure.gpu_busy import require_idle
from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.spec.plan import make_plan
from rtp_llm_mori.strategy.tuned import fastest
from rtp_llm_mori.strategy.tuning_file import Entry
from rtp_llm_mori.tools.tune.tuner import Tuner
from rtp_llm_mori.utils.json_file import locked


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the tuning file to write or add to")
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=positive,
        metavar="N",
        help="on each rank; a result serves batches above half its size (default: 1, 2, 4, ... max_tokens_per_rank)",
    )
    parser.add_argument(
        *spellings("budget_s"),
        type=positive,
        default=120,
        help="seconds to search each router's and each executor's settings (default: 120)",
    )
    parser.add_argument("--workers", type=positive, help="compiling processes a rank (default: as many as fit a GPU)")
    parser.add_argument("--again", action="store_true", help="also measure what the file already holds")
    add_subject_flags(parser, without=["tuning_file"])


def run(args: Namespace) -> int:
    args.problems, args.out = problems(args, tuning_file=""), args.out.expanduser()
    if args.out.is_dir():
        raise IsADirectoryError(f"--out is {args.out}, a folder; name a file")
    # Taken before the ranks start, so that a tuner which waits holds no GPU.
    with locked(args.out) if is_first_process() else nullcontext():
        return on_ranks(work, args)


def work(args: Namespace, device: torch.device) -> int:
    quiet_factories()
    if not args.allow_busy:
        require_idle(device)
    untuned = []
    for problem in args.problems:
        buckets = _buckets(args.tokens, problem.config.max_tokens_per_rank)
        entries = Tuner(problem.layer(device), args.out, args.budget_s, args.workers, args.again).run(buckets)
        if dist.get_rank() == 0 and not _report(problem, entries, buckets, args.out):
            untuned.append(str(problem))
    if untuned:
        raise ValueError(f"no router and executor got through every bucket for {'; '.join(untuned)}; see why above")
    return 0


def _buckets(asked: Sequence[int] | None, chunk_size: int) -> list[int]:
    """The sizes of round that these batches are run in."""
    counts = asked or [1 << bits for bits in range(chunk_size.bit_length() + 1)]
    return sorted({next(make_plan((count,), chunk_size).each_round()).size for count in counts})


def _report(problem: Problem, entries: Sequence[Entry], buckets: Sequence[int], path: Path) -> bool:
    from tabulate import tabulate

    rows = [
        [entry.tokens, *entry.pair, None, None, None, f"wrong: {entry.wrong}"]
        if entry.wrong
        else [entry.tokens, *entry.pair, entry.default_us, entry.us, entry.default_us / entry.us, _changes(entry)]
        for entry in sorted(entries, key=lambda entry: entry.tokens)
    ]
    headers = ("tokens", "router", "executor", "default us", "tuned us", "speed-up", "retuned")
    if rows:
        print(f"\n{problem}\n{tabulate(rows, headers, floatfmt=('', '', '', '.1f', '.1f', '.2f'))}")
    if pair := fastest(entries, [entry.pair for entry in entries]):
        switch = " --use_mori_ep" * pair[0].startswith("mori")
        print(f"Fastest: {' + '.join(pair)}. Run with --tuning_file {path}{switch}", flush=True)
    return bool(pair) and set(buckets) <= {entry.tokens for entry in entries if not entry.wrong}


def _changes(entry: Entry) -> str:
    return ", ".join([*entry.router_settings, *entry.executor_settings]) or "-"
