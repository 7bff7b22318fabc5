"""A run of launches that is worked out once, so that a call costs the host one allocation and the launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from rtp_llm_mori.kernels.runtime.interpreter import INTERPRETED
from rtp_llm_mori.kernels.runtime.launch import Grid, Launch, current_stream
from rtp_llm_mori.utils.intmath import round_up

Replay = tuple[Callable[..., None], Callable[[list[Any]], Any]]  # a compiled launch, and what picks its arguments


@dataclass(frozen=True, eq=False)
class Variable:
    """A launch's argument that changes from call to call."""

    values: list[int]
    index: int


@dataclass(frozen=True, eq=False)
class Buffer(Variable):
    """Stands for a matrix. Triton takes it for a tensor, and so do its descriptors."""

    dtype: torch.dtype
    shape: tuple[int, int]
    pitch: int  # elements from one row to the next

    def data_ptr(self) -> int:
        return self.values[self.index]

    def stride(self, dim: int) -> int:
        return (self.pitch, 1)[dim]

    def ptr_range(self) -> int:
        """On AMD, Triton uses buffer loads where this is under 2 GiB."""
        return self.shape[0] * self.pitch * self.dtype.itemsize


class LaunchPlan:
    """Launches for up to `capacity` rows of tensors like `like`: in dtypes, widths, None and alignment.

    All scratch lives until the last launch is queued, since kernels that overlap could not share any.
    """

    def __init__(self, capacity: int, like: Sequence[Tensor | None]) -> None:
        self._values: list[int] = []  # of the variables, in this call
        self._lock = Lock()
        self._stream, self.rows = Variable(*self._place()), Variable(*self._place())
        self.arguments: list[Any] = [self._stand_in(tensor, capacity) for tensor in like]
        self._offsets: list[int] = []  # of the scratch buffers
        self._scratch_bytes = 0
        self._steps: list[tuple[Launch, Grid, tuple[Any, ...]]] = []
        self._replays: list[Replay] = []
        self._fixed: list[Any] = []  # the other arguments of all replays

    def scratch(self, rows: int, width: int, dtype: torch.dtype) -> Buffer:
        buffer = Buffer(*self._place(), dtype, (rows, width), width)
        self._offsets.append(self._scratch_bytes)
        self._scratch_bytes += round_up(buffer.ptr_range(), 256)
        return buffer

    def add(self, launch: Launch, grid: Grid, *args: Any) -> None:
        self._steps.append((launch, grid, args))

    def __call__(self, tensors: Sequence[Any]) -> Tensor:
        """Launch on the current stream, for as many rows as the first tensor has. It gives the scratch."""
        scratch = tensors[0].new_empty(self._scratch_bytes, dtype=torch.uint8)
        start = scratch.data_ptr()
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        with self._lock:
            self._values[1:] = [tensors[0].shape[0], *addresses, *[start + offset for offset in self._offsets]]
            if self._replays:
                self._values[0] = current_stream()
                table = self._values + self._fixed
                for run, pick in self._replays:
                    run(*pick(table))
            else:
                self._first_call(tensors, scratch)
        return scratch

    def view(self, buffer: Buffer, scratch: Tensor) -> Tensor:
        """A scratch buffer's elements, in a row."""
        offset = self._offsets[buffer.index - 2 - len(self.arguments)]
        return scratch[offset : offset + buffer.ptr_range()].view(buffer.dtype)

    def _place(self) -> tuple[list[int], int]:
        """Room for one more variable."""
        self._values.append(0)
        return self._values, len(self._values) - 1

    def _stand_in(self, tensor: Tensor | None, rows: int) -> Buffer | None:
        place = self._place()
        return None if tensor is None else Buffer(*place, tensor.dtype, (rows, tensor.shape[-1]), tensor.shape[-1])

    def _first_call(self, tensors: Sequence[Any], scratch: Tensor) -> None:
        def for_triton(arg: Any) -> Any:
            if isinstance(arg, Buffer) and INTERPRETED:
                is_argument = arg.index - 2 < len(tensors)
                return tensors[arg.index - 2].view(-1).view(arg.dtype) if is_argument else self.view(arg, scratch)
            return self._values[arg.index] if type(arg) is Variable else arg

        replays: list[Replay] = []
        for launch, grid, args in self._steps:
            if compiled := launch.through_triton(grid, *map(for_triton, args)):
                indices = map(self._index_of, launch.run_arguments(compiled, grid, self._stream, args))
                replays.append((compiled.run, itemgetter(*indices)))
        if replays:
            self._steps, self._replays = [], replays

    def _index_of(self, arg: Any) -> int:
        if isinstance(arg, Variable):
            return arg.index
        # Triton would ask the driver about a tensor at every launch. The plan's owner keeps it alive.
        self._fixed.append(arg.data_ptr() if isinstance(arg, Tensor) and arg.is_cuda else arg)
        return len(self._values) + len(self._fixed) - 1
