"""Overlapping consecutive kernels through programmatic dependent launch, on Hopper.

With OVERLAP a kernel may start once every program of the one before has called `release`, and
`wait` blocks until that one has finished. Every program waits before it ends and before it writes.
The kernel after the sort releases only once it has waited, so later ones may read the routes at once.
Loads before a wait bypass the L1 cache (`.cg`), which may still hold what an earlier kernel saw.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_wait()


@triton.jit
def release(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_launch_dependents()
