"""Timing work on one rank or on several, from graphs or eagerly."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.strategy.tuning_file import Timing

Lap = Callable[[], None]
Work = Callable[[Lap], object]  # it may call its argument between stages, to have them timed apart
Select = Callable[[int], object]

_EVICTING_BYTES = 512 << 20  # twice the Infinity Cache of an MI300X
_MIN_REPEATS, _MAX_REPEATS = 7, 200


class Timer:
    """With `coordinator`, every rank makes the same calls and gets the same figures.

    On a GPU each repeat starts with cold caches, as a layer does after the rest of a model has run.
    """

    def __init__(self, device: torch.device, coordinator: Coordinator | None = None, *, graph: bool) -> None:
        self._on_gpu = device.type == "cuda"
        if graph and not self._on_gpu:
            raise ValueError(f"graph timing needs a GPU, and the device is {device}; time eagerly")
        self.mode = "graph" if graph else "eager"
        self._coordinator = coordinator
        if self._on_gpu:
            self._evictor = torch.zeros(_EVICTING_BYTES // 4, device=device)
            self._stream = torch.cuda.Stream(device)

    def time(self, work: Work, seconds: float = 0.05) -> Timing:
        return self.compare([work], seconds)[0]

    def compare(self, works: Sequence[Work], seconds: float = 0.05, select: Select = lambda _: None) -> list[Timing]:
        """About `seconds` for each. They take turns, so that a drifting clock rate favours none.

        `select` is given a work's index, untimed, before that work's Python runs.
        """
        if self.mode == "graph":
            torch.cuda.empty_cache()  # the pools of earlier graphs, which cannot be freed during a capture
            works = [self._captured(work, partial(select, index)) for index, work in enumerate(works)]
            return self._timed(works, seconds, lambda _: None)
        return self._timed(works, seconds, select)

    def _timed(self, works: Sequence[Work], seconds: float, select: Select) -> list[Timing]:
        self._samples(works, select, 1)
        began = time.perf_counter()
        self._samples(works, select, 1)
        each = max(self._from_all(time.perf_counter() - began)) / len(works)
        mine = self._samples(works, select, min(max(int(seconds / each), _MIN_REPEATS), _MAX_REPEATS))
        return [_summary(np.array(ranks)) for ranks in zip(*self._from_all(mine), strict=True)]

    def _from_all(self, value: Any) -> list[Any]:
        return self._coordinator.exchange("timings", value) if self._coordinator else [value]

    def _samples(self, works: Sequence[Work], select: Select, repeats: int) -> list[list[list[float]]]:
        """Microseconds by work, repeat and stage."""
        self._from_all(None)  # lines the ranks up; their own collectives then keep them so
        turns = [[self._marked(work, partial(select, i)) for i, work in enumerate(works)] for _ in range(repeats)]
        if self._on_gpu:
            torch.cuda.synchronize()
        return [[self._spans(marks) for marks in repeated] for repeated in zip(*turns, strict=True)]

    def _marked(self, work: Work, select: Callable[[], object]) -> list[Any]:
        marks: list[Any] = []

        def lap() -> None:
            marks.append(torch.cuda.current_stream().record_event(_event()) if self._on_gpu else time.perf_counter())

        select()
        if self._on_gpu:
            self._evictor.sum()  # a read, since writing would leave dirty lines for the work to flush
            if self.mode == "eager":
                torch.cuda.synchronize()  # or the host's time would hide behind the eviction
        lap()
        work(lap)
        lap()
        return marks

    def _spans(self, marks: list[Any]) -> list[float]:
        return [1e3 * a.elapsed_time(b) if self._on_gpu else 1e6 * (b - a) for a, b in pairwise(marks)]

    def _captured(self, work: Work, select: Callable[[], object]) -> Work:
        """One graph for each stage, since ROCm cannot time events inside a graph."""
        graphs: list[torch.cuda.CUDAGraph] = []
        pool = torch.cuda.graph_pool_handle()

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

        def cut() -> None:
            graphs[-1].capture_end()
            begin()

        def replay(lap: Lap) -> None:
            graphs[0].replay()
            for graph in graphs[1:]:
                lap()
                graph.replay()

        select()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # one rank dispatches nothing
            work(lambda: None)  # compiles, and lets libraries set up this stream
            torch.cuda.synchronize()
            begin()
            try:
                work(cut)
            finally:
                graphs[-1].capture_end()
        return replay


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def _summary(samples: np.ndarray) -> Timing:
    """From microseconds by rank, repeat and stage."""
    low, median, high = np.percentile(samples.sum(2).max(0), [25, 50, 75])
    return Timing(float(median), float(high - low) / 2, np.median(samples, 1).tolist())
