"""Launching a kernel with little host time."""

from typing import Any

import torch
from triton.compiler import CompiledKernel

Grid = tuple[int, int, int]

_HIP = torch.version.hip is not None


class Launch:
    """A kernel with its constants and options fixed.

    Triton looks at every argument of every call to find the compiled variant, which takes longer
    than a small kernel runs. This remembers the variant that the first call got, so later calls must
    agree with the first in dtypes, in None, and in the 16-byte alignment or divisibility by 16 of the
    arguments that the kernel does not exempt.
    """

    def __init__(self, kernel: Any, constants: tuple[Any, ...], **options: Any) -> None:
        self.kernel = kernel
        self.constants = constants  # the kernel's last parameters
        self.options = {"enable_fp_fusion": True} | options  # Triton 3.10 turns it off by default
        self._compiled: dict[tuple[bool, ...], CompiledKernel | None] = {}

    def __call__(self, grid: Grid, *args: Any) -> None:
        key = _within_2_gib(args) if _HIP else ()
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self.through_triton(grid, *args)
        else:
            compiled.run(*self.run_arguments(compiled, grid, current_stream(), args))

    def through_triton(self, grid: Grid, *args: Any) -> CompiledKernel | None:
        """Launch the slow way. It gives the variant that ran, except in the interpreter."""
        return self.kernel[grid](*args, *self.constants, **self.options)

    def run_arguments(self, compiled: CompiledKernel, grid: Grid, stream: Any, args: Any) -> tuple[Any, ...]:
        """As Inductor launches: without the hooks of Triton's own profiler, which cost more than the launch."""
        return (*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args, *self.constants)


def current_stream() -> int:
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def _within_2_gib(args: tuple[Any, ...]) -> tuple[bool, ...]:
    """On AMD, Triton gives such tensors 32-bit buffer offsets, which would wrap on a larger one."""
    return tuple(arg.untyped_storage().nbytes() < 2**31 for arg in args if isinstance(arg, torch.Tensor))
