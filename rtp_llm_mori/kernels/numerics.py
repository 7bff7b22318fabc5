"""Arithmetic that gives the same answer on a GPU and in Triton's interpreter.

The interpreter multiplies bfloat16 numbers as if they were integers, and misrounds float32 to
bfloat16 and to FP8.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to the nearest `dtype`, ties to even."""
    if INTERPRETED:
        dropped: tl.constexpr = 23 - dtype.fp_mantissa_width
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped << dropped
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x.to(dtype)
