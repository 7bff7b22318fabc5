"""What `trace` prints."""

import shlex
from collections import Counter
from pathlib import Path

from rtp_llm_mori.tools.trace.breakdown import Breakdown
from rtp_llm_mori.tools.trace.classify import COLLECTIVE, EXPERTS, GATE, MORI, REST, ROUTING, UNKNOWN
from rtp_llm_mori.tools.trace.reader import opened

_PARTS = {ROUTING: (ROUTING,), EXPERTS: (EXPERTS,), REST: (REST, GATE, COLLECTIVE, UNKNOWN)}
_LISTED = 4  # kernels of each part
_MUCH = 0.1  # of the time


def report(path: Path, model: str) -> None:
    with opened(path) as (events, ranks):
        times = Breakdown.of(events)
    if not (total := times.us()):
        raise ValueError(
            f"{path} holds no GPU kernels in PyTorch's traceEvents or rocprofv3's kernel_dispatch; "
            "profile on a GPU, with ProfilerActivity.CUDA or --kernel-trace"
        )
    print(f"{total / 1e3:.3f} ms of GPU time in {times.kernels} kernels and copies, {times.replayed} from graphs\n")
    for part, kinds in _PARTS.items():
        print(f"{times.us(*kinds) / total:6.1%} {times.us(*kinds) / 1e3:10.3f} ms  {part}")
        _list_longest(times, kinds)
    if share := times.us(COLLECTIVE) / total:
        print(f"\nThe rest includes {share:.1%} in unmarked collectives, which may be dispatch and combine.")
    if (share := times.us(UNKNOWN) / total) >= _MUCH:
        print(
            f"\nThe rest includes {share:.1%} in unknown kernels, so the other shares may be too low. "
            "A PyTorch trace with CPU activity and without graphs shows the operators that launch them."
        )
        _list_longest(times, (UNKNOWN,))
    if not times.us(ROUTING, EXPERTS):
        print("\nNo mixture-of-experts kernel was recognised.")
        return
    flags = [f"--model {shlex.quote(model)}"]
    if ranks:
        flags.append(f"--ep_size {ranks}")
    if any(map(MORI.search, times.kinds[ROUTING])):
        flags.append("--use_mori_ep")
    print(f"\nNext: rtp-llm-mori tune {' '.join(flags)} --out tuning.json")


def _list_longest(times: Breakdown, kinds: tuple[str, ...]) -> None:
    kernels: Counter[str] = Counter()
    for kind in kinds:
        kernels.update(times.kinds[kind])
    for name, us in kernels.most_common(_LISTED):
        shown = (
            name[:88] if name.isascii() and name.isprintable() else ascii(name[:88])
        )  # or it could steer the terminal
        print(f"{us / times.us():28.1%}  {shown}")
