"""The layer's marks in a PyTorch profile."""

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

DISPATCH, EXPERTS, COMBINE = (f"rtp_llm_mori.{name}" for name in ("dispatch", "experts", "combine"))
_UNMARKED = nullcontext()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def phase(name: str) -> AbstractContextManager[object]:
    """`record_function` takes microseconds even when nothing is recording."""
    return profiler.record_function(name) if profiler._is_profiler_enabled else _UNMARKED
