"""Overlapping consecutive kernels through programmatic dependent launch (PDL), on Hopper.

With PDL a kernel may start once every program of the one before has called `release`, and `wait` blocks until
that one has finished. The sort releases only once it has waited, so later kernels may read the caller's tensors and
write to scratch at once. So does the last kernel before the first GEMM's loop, so later ones may read the routes.
Loads before a wait bypass the L1 cache (`.cg`), which may still hold what an earlier kernel saw.

With many tiles, a kernel's last ones leave most SMs idle. So the next may `wait_for` one expert's rows
instead, which the one before `report`s as it stores them. That cannot hang: all programs that a waiting one needs
have released, and so are running or done.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    if PDL:
        cuda.gdc_wait()


@triton.jit
def release(PDL: tl.constexpr) -> None:
    if PDL:
        cuda.gdc_launch_dependents()


@triton.jit
def finish(PDL: tl.constexpr) -> None:
    """Keep a kernel from ending before the one before it, so that waiting for it is waiting for both."""
    if PDL and tl.program_id(0) == tl.num_programs(0) - 1:
        cuda.gdc_wait()


@triton.jit
def report(progress: tl.tensor, stored: tl.tensor) -> None:
    tl.debug_barrier()  # one thread reports for all
    tl.atomic_add(progress, stored.to(tl.int64), sem="release")


@triton.jit
def wait_for(progress: tl.tensor, stored: tl.tensor) -> None:
    """Asking more often would slow the programs that it waits for. The fence orders loads through descriptors."""
    tl.inline_asm_elementwise(
        """{ .reg .pred early; .reg .b64 seen;
        again: ld.acquire.gpu.global.b64 seen, [$1]; setp.lt.s64 early, seen, $2;
        @early nanosleep.u32 512; @early bra again; fence.proxy.async.global; }""",
        "=r,l,l",
        [progress, stored],
        tl.int32,
        is_pure=False,
        pack=1,
    )
