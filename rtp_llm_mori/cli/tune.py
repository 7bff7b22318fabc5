"""Find the fastest router, executor and launch settings for a layer on this hardware.

Every candidate is checked against a float32 reference before its time counts. Pass the file that this
writes as --tuning_file. What the file already holds for this layer and machine is not measured again.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from rtp_llm_mori.cli.flags import NOT_FOR_TOOLS, spellings
from rtp_llm_mori.cli.launch import on_ranks, ranks_and_device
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
from rtp_llm_mori.utils.json_file import locked, require_replaceable

if TYPE_CHECKING:
    import torch

_LEFT_OFF = (*NOT_FOR_TOOLS, "tuning_file")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the tuning file to write or add to")
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=up_to(MAX_TOKENS),
        metavar="N",
        help="on each rank; a result serves batches above half its size (default: 1, 2, 4, ... max_tokens_per_rank)",
    )
    parser.add_argument(
        *spellings("budget_s"),
        type=up_to(MAX_SECONDS),
        default=120,
        help="seconds to search each router's and each executor's settings (default: 120)",
    )
    parser.add_argument("--workers", type=up_to(256), help="compiling processes a rank (default: as many as fit a GPU)")
    parser.add_argument("--again", action="store_true", help="also measure what the file already holds")
    add_problem_flags(parser, _LEFT_OFF)


def run(args: Namespace) -> int:
    args.problems, args.out = problems(args, _LEFT_OFF), args.out.expanduser()
    if len(recorded := loads(args, ranks_and_device(args)[0])) > 1:
        raise ValueError("all layers share one set of launch settings; give --load_layer one number")
    args.load = recorded[0] if recorded else None
    if args.out.is_dir():
        raise IsADirectoryError(f"--out is {args.out}, a folder; name a file")
    require_replaceable(args.out)
    # Taken before the ranks start, so that a tuner which waits holds no GPU.
    with locked(args.out) if is_first_process() else nullcontext():
        return on_ranks(work, args)


def work(args: Namespace, device: torch.device) -> int:
    from rtp_llm_mori.measure.gpu_busy import require_idle
    from rtp_llm_mori.tools.tune.run import run_tune
    from rtp_llm_mori.tools.tune.tuner import SearchOptions

    quiet_factories()
    if not args.allow_busy:
        require_idle(device)
    search = SearchOptions(args.budget_s, args.workers, args.load)
    run_tune(args.problems, args.tokens, args.out, device, search, args.again)
    return 0
