"""Check every usable router and executor against a float32 reference.

Prints the devices, the libraries and why each router or executor declines, then runs the rest on
uneven, idle and multi-chunk batches at several capacities. Exits non-zero on any mismatch.
"""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace

import torch
import torch.distributed as dist

from rtp_llm_mori.cli.flags import add_flags, given_fields
from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks
from rtp_llm_mori.config import RUNTIME_FIELDS, SHAPE_FIELDS
from rtp_llm_mori.formats import BF16, FORMATS_BY_NAME, FP8_BLOCK, FP8_CHANNEL, MXFP4
from rtp_llm_mori.tools.check.report import Printer
from rtp_llm_mori.tools.check.run import run_check

FORMATS = (BF16, FP8_BLOCK, FP8_CHANNEL, MXFP4)


def add_arguments(parser: ArgumentParser) -> None:
    add_rank_flags(parser)
    parser.add_argument("--model", help="use this model's shape and format, and compare its logits with one rank's")
    parser.add_argument("--json", action="store_true", help="print a report for a bug, and the text on standard error")
    parser.add_argument(
        "--format",
        nargs="+",
        type=str.lower,
        choices=[format.name for format in FORMATS_BY_NAME.values()],
        help=f"of the random weights (default: {' '.join(format.name for format in FORMATS)})",
    )
    add_flags(parser, (*SHAPE_FIELDS, *(name for name in RUNTIME_FIELDS if name != "fake_balance_expert")))


def run(args: Namespace) -> int:
    if args.model and (clashes := [name for name in ("format", *SHAPE_FIELDS) if getattr(args, name)]):
        raise ValueError(f"--model brings its own shape and format; drop --{', --'.join(clashes)}")
    return on_ranks(work, args)


def work(args: Namespace, device: torch.device) -> int:
    logging.getLogger("rtp_llm_mori").setLevel(logging.WARNING)  # or every trial would log its choice
    formats = [FORMATS_BY_NAME[name] for name in dict.fromkeys(args.format)] if args.format else FORMATS
    speaks = dist.get_rank() == 0
    # Native libraries and their compilers print on standard output, which is for the report alone.
    sys.stdout.flush()
    with open(os.dup(1), "w") as out:
        os.dup2(2, 1)
        try:
            narrator = Printer((sys.stderr if args.json else out) if speaks else None)
            report = run_check(given_fields(args), formats, args.model, device, narrator)
        finally:
            sys.stdout.flush()
            os.dup2(out.fileno(), 1)
        if speaks and args.json:
            print(report.to_json(), file=out)
    # Only one rank fails, or the launcher would end it before it had reported.
    return int(speaks and bool(report.failures))
