"""Report the share of GPU time in dispatch and combine, in experts and in the rest.

It reads a PyTorch profiler trace from any engine, plain or gzipped, in bounded memory.
"""

import shlex
from argparse import ArgumentParser, Namespace
from heapq import nlargest
from pathlib import Path

from rtp_llm_mori.tools.trace.breakdown import Shares
from rtp_llm_mori.tools.trace.classify import COLLECTIVE, EXPERTS, MORI, PARTS, REST, ROUTING

_LISTED = 4  # kernels of each part


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="as export_chrome_trace wrote it")
    parser.add_argument("--model", default="MODEL", help="to name in the tune command that is suggested")


def run(args: Namespace) -> int:
    from rtp_llm_mori.tools.trace.reader import opened

    with opened(args.file) as (events, ranks):
        shares = Shares.of(events)
    if not (total := shares.us()):
        raise ValueError(f"{args.file} holds no GPU kernels; profile on a GPU, with ProfilerActivity.CUDA")
    print(f"{total / 1e3:.3f} ms of GPU time in {shares.kernels} kernels and copies, {shares.replayed} from graphs\n")
    for part in PARTS:
        print(f"{shares.us(part) / total:6.1%} {shares.us(part) / 1e3:10.3f} ms  {part}")
        for name, us in nlargest(_LISTED, shares.parts[part].items(), key=lambda kernel: kernel[1]):
            print(f"{us / total:28.1%}  {name:.88}")
    if unplaced := sum(us for name, us in shares.parts[REST].items() if COLLECTIVE.search(name)):
        print(f"\nThe rest includes {unplaced / total:.1%} in unmarked collectives, which may be dispatch and combine.")
    if not shares.us(ROUTING, EXPERTS):
        print("\nNo mixture-of-experts kernel was recognised, so there is nothing to tune.")
        return 0
    flags = [f"--model {shlex.quote(args.model)}", *[f"--ep_size {ranks}"] * bool(ranks)]
    flags += ["--use_mori_ep"] * any(map(MORI.search, shares.parts[ROUTING]))
    print(f"\nNext: rtp-llm-mori tune {' '.join(flags)} --out tuning.json")
    return 0
