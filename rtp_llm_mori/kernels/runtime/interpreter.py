"""Arithmetic that gives the same answer on a GPU and in Triton's interpreter.

The interpreter multiplies bfloat16 numbers as if they were integers, loses the subnormal ones, and
misrounds float32 to bfloat16 and to FP8.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    if x.dtype.is_bf16():
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = _widen(a), _widen(b)
    return tl.dot(a, b, acc)


@triton.jit
def truncate(x: tl.tensor) -> tl.tensor:
    """float32 to bfloat16, for numbers that need no rounding."""
    return (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to the nearest `dtype`, ties to even."""
    if INTERPRETED and dtype != tl.float32:
        dropped: tl.constexpr = 23 - dtype.fp_mantissa_width
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped << dropped
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
        if dtype.is_bf16():
            x = truncate(x)
    return x.to(dtype)
