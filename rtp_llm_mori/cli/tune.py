"""Find the fastest router, executor and launch settings for a layer on this hardware.

Every candidate is checked against a float32 reference before its time counts. Pass the file that this
writes as --tuning_file. What the file already holds for this layer and machine is not measured again.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from rtp_llm_mori.cli.flags import spellings
from rtp_llm_mori.cli.launch import on_ranks
from rtp_llm_mori.cli.problem_flags import add_problem_flags, is_first_process, positive, problems, quiet_factories
from rtp_llm_mori.utils.json_file import locked

if TYPE_CHECKING:
    import torch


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
    add_problem_flags(parser, without=["tuning_file"])


def run(args: Namespace) -> int:
    args.problems, args.out = problems(args, tuning_file=""), args.out.expanduser()
    if args.out.is_dir():
        raise IsADirectoryError(f"--out is {args.out}, a folder; name a file")
    # Taken before the ranks start, so that a tuner which waits holds no GPU.
    with locked(args.out) if is_first_process() else nullcontext():
        return on_ranks(work, args)


def work(args: Namespace, device: torch.device) -> int:
    import torch.distributed as dist

    from rtp_llm_mori.measure.gpu_busy import require_idle
    from rtp_llm_mori.tools.tune.report import report
    from rtp_llm_mori.tools.tune.tuner import Tuner, token_buckets

    quiet_factories()
    if not args.allow_busy:
        require_idle(device)
    untuned = []
    for problem in args.problems:
        buckets = token_buckets(args.tokens, problem.config.max_tokens_per_rank)
        entries = Tuner(problem.layer(device), args.out, args.budget_s, args.workers, args.again).run(buckets)
        if dist.get_rank() == 0 and not report(problem, entries, buckets, args.out):
            untuned.append(str(problem))
    if untuned:
        raise ValueError(f"no router and executor got through every bucket for {'; '.join(untuned)}; see why above")
    return 0
