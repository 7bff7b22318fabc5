"""One step of the GEMM: loading a tile of weights in any format, and multiplying by it."""

import triton
import triton.language as tl

from rtp_llm_mori.kernels import mxfp4
from rtp_llm_mori.kernels.numerics import dot


@triton.jit
def _load(
    start: tl.tensor, panel: tl.tensor, offsets: tl.tensor, stride: tl.tensor, left: tl.tensor, EVEN: tl.constexpr
) -> tl.tensor:
    """Elements of several panels. A last step may reach past the `left` that remain."""
    pointers = start + (panel * stride + offsets)
    return tl.load(pointers) if EVEN else tl.load(pointers, panel < left, 0)


@triton.jit
def _side_by_side(
    w: tl.tensor, row: tl.tensor, n: tl.tensor, left: tl.tensor,
    ROWS: tl.constexpr, PANELS: tl.constexpr, WIDTH: tl.constexpr, EVEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, PANELS * WIDTH] elements."""
    column = tl.arange(0, PANELS * WIDTH)[None, :]
    offsets = tl.arange(0, ROWS)[:, None] * WIDTH + column % WIDTH
    return _load(w + row * WIDTH, column // WIDTH, offsets, n * WIDTH, left, EVEN)


@triton.jit
def load_weights(
    w: tl.tensor, w_scale: tl.tensor, expert: tl.tensor, output: tl.tensor, step: tl.tensor, n: tl.tensor,
    panels: tl.tensor, JOB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """[outputs, depth] weights, and the scales that are not yet in them."""
    ROWS: tl.constexpr = TILE.outputs
    PANELS: tl.constexpr = TILE.depth // JOB.panel
    EVEN: tl.constexpr = JOB.even or PANELS == 1
    row, left = (expert * panels + step * PANELS) * n + output, panels - step * PANELS
    at, panel, scales = row.to(tl.int64), tl.arange(0, PANELS)[:, None], 1.0
    if JOB.decode == "native":
        weights = _side_by_side(w, at, n, left, ROWS, PANELS, 32, EVEN)
        scales = _side_by_side(w_scale, at, n, left, ROWS, PANELS, 2, EVEN)
    elif JOB.decode == "bf16":
        words = _load(w + at * 8, panel, tl.arange(0, ROWS * 8)[None, :], n * 8, left, EVEN)
        start = (w_scale + at * 2).to(tl.pointer_type(tl.int32))
        exponents = _load(start, panel, tl.arange(0, ROWS // 2)[None, :], n // 2, left, EVEN)
        weights = mxfp4.through_bf16(words, exponents, JOB.wgmma)
    elif JOB.decode == "fp8":
        words = _load(w + at * 16, panel, tl.arange(0, ROWS * 16)[None, :], n * 16, left, EVEN)
        byte = tl.arange(0, ROWS * 16)  # each lane loads its row's scales itself, so they never pass through LDS
        offsets = tl.max_contiguous(byte // 256 * 64 + byte % 64, 4)
        exponents = _load(w_scale + at * 4, panel, offsets[None, :], n * 4, left, EVEN)
        weights = mxfp4.through_fp8(words, exponents, tl.float8e4b8 if JOB.fnuz else tl.float8e4nv)
    else:
        weights = w.load([row, 0]) if TILE.descriptors else _side_by_side(w, at, n, left, ROWS, PANELS, JOB.panel, EVEN)
        if w_scale is not None:
            pair = w_scale + ((expert * tl.cdiv(n, 256) + output // 256) * panels + step) * 2
            if JOB.activation is None:
                scales = tl.load(pair + output // 128 % 2)
            else:
                is_up = tl.expand_dims(tl.arange(0, ROWS) & 8 != 0, 0 if TILE.tokens_left else 1)
                scales = tl.where(is_up, tl.load(pair + 1), tl.load(pair))
    return weights, scales


@triton.jit
def multiply(
    acc: tl.tensor, x: tl.tensor, x_scale: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    JOB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`acc` is [tokens, outputs] if the tokens are the left operand, else [outputs, tokens]."""
    if JOB.decode == "bf16" and not JOB.wgmma:
        x = mxfp4.by_fours(x)
    a, b = (x, weights.T) if TILE.tokens_left else (weights, x.T)
    if JOB.decode == "native":
        acc = tl.dot_scaled(a, scales, "e2m1", b, None, "bf16", acc, fast_math=True)
    elif x.dtype.is_fp8():
        # Hopper's FP8 matrix units keep fewer bits than float32, so each step's product is added outside them.
        terms = [dot(a, b, None), tl.expand_dims(x_scale, 1 if TILE.tokens_left else 0) * scales, acc]
        if JOB.wgmma:  # pinned in place, or it sinks below the next band's product and both need registers
            acc = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, tl.float32, False, 1)
        else:
            acc = tl.fma(terms[0], terms[1], terms[2])
    else:
        acc = dot(a, b, acc)
    if JOB.decode is not None and JOB.wgmma:
        # Using the sums makes the step wait for them. Otherwise the next one decodes into registers
        # that wgmma may still be reading, which now and then gives wrong sums (triton-lang/triton#9433).
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)
    return acc
