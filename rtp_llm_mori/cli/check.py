"""Check every usable router and executor against a float32 reference.

Prints the devices, the libraries and why each router or executor declines, then runs the rest on
uneven, idle and multi-chunk batches at several capacities, and with every activation, biases and
the other features that an executor does not decline. Exits non-zero on any mismatch.
"""

from __future__ import annotations

import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from rtp_llm_mori.cli.flags import NOT_FOR_TOOLS, add_flags, add_format_flag, given_fields, left_off
from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks
from rtp_llm_mori.config import RUNTIME_FIELDS, SHAPE_FIELDS

if TYPE_CHECKING:
    import torch


def add_arguments(parser: ArgumentParser) -> None:
    add_rank_flags(parser)
    parser.add_argument("--model", help="use this model's shape and format, and compare its logits with one rank's")
    parser.add_argument(
        "--json", action="store_true", help="also time each pair, and print a report; the text goes to standard error"
    )
    add_format_flag(parser, "of the random weights (default: all that can hold the shape, some briefly)")
    add_flags(parser, (*SHAPE_FIELDS, *(name for name in RUNTIME_FIELDS if name not in NOT_FOR_TOOLS)))


def run(args: Namespace) -> int:
    if args.model and (clashes := [name for name in ("format", *SHAPE_FIELDS) if getattr(args, name)]):
        raise ValueError(f"--model brings its own shape and format; drop --{', --'.join(clashes)}")
    return on_ranks(work, args)


def work(args: Namespace, device: torch.device) -> int:
    import torch.distributed as dist

    from rtp_llm_mori.tools.check.report import Printer
    from rtp_llm_mori.tools.check.run import run_check

    logging.getLogger("rtp_llm_mori").setLevel(logging.WARNING)  # or every trial would log its choice
    is_first = dist.get_rank() == 0
    # Native libraries and their compilers print on standard output, which is for the report alone.
    sys.stdout.flush()
    with open(os.dup(1), "w") as out:
        os.dup2(2, 1)
        try:
            printer = Printer((sys.stderr if args.json else out) if is_first else None)
            options = given_fields(args) | left_off(NOT_FOR_TOOLS)
            report = run_check(options, args.format, args.model, device, printer, timed=args.json)
        finally:
            sys.stdout.flush()
            os.dup2(out.fileno(), 1)
        if is_first and args.json:
            print(report.to_json(), file=out)
    # Only one rank fails, or the launcher would end it before it had reported.
    return int(is_first and bool(report.failures))
