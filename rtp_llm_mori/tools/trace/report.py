"""What `trace` prints."""

import shlex
from heapq import nlargest
from pathlib import Path

from rtp_llm_mori.tools.trace.breakdown import Breakdown
from rtp_llm_mori.tools.trace.classify import COLLECTIVE, EXPERTS, MORI, PARTS, REST, ROUTING
from rtp_llm_mori.tools.trace.reader import opened

_LISTED = 4  # kernels of each part


def report(path: Path, model: str) -> None:
    with opened(path) as (events, ranks):
        times = Breakdown.of(events)
    if not (total := times.us()):
        raise ValueError(f"{path} holds no GPU kernels; profile on a GPU, with ProfilerActivity.CUDA")
    print(f"{total / 1e3:.3f} ms of GPU time in {times.kernels} kernels and copies, {times.replayed} from graphs\n")
    for part in PARTS:
        print(f"{times.us(part) / total:6.1%} {times.us(part) / 1e3:10.3f} ms  {part}")
        for name, us in nlargest(_LISTED, times.parts[part].items(), key=lambda kernel: kernel[1]):
            print(f"{us / total:28.1%}  {name:.88}")
    if unplaced := sum(us for name, us in times.parts[REST].items() if COLLECTIVE.search(name)):
        print(f"\nThe rest includes {unplaced / total:.1%} in unmarked collectives, which may be dispatch and combine.")
    if not times.us(ROUTING, EXPERTS):
        print("\nNo mixture-of-experts kernel was recognised, so there is nothing to tune.")
        return
    flags = [f"--model {shlex.quote(model)}"]
    if ranks:
        flags.append(f"--ep_size {ranks}")
    if any(map(MORI.search, times.parts[ROUTING])):
        flags.append("--use_mori_ep")
    print(f"\nNext: rtp-llm-mori tune {' '.join(flags)} --out tuning.json")
