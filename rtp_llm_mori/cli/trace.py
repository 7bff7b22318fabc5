"""Report the share of GPU time in dispatch and combine, in experts and in the rest.

It reads any engine's trace from PyTorch's profiler or from rocprofv3, plain or gzipped, in bounded memory.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="JSON, from export_chrome_trace or rocprofv3")
    parser.add_argument("--model", default="MODEL", help="to name in the tune command that is suggested")


def run(args: Namespace) -> int:
    from rtp_llm_mori.tools.trace.report import report

    report(args.file, args.model)
    return 0
