"""One step of the GEMM: loading tokens, weights in any format and scales, and multiplying them."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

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
def _gather(
    x: tl.tensor, origin: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, JOB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = tl.arange(0, WIDTH)[None, :]
    wanted = live[:, None] if JOB.k % TILE.depth == 0 else live[:, None] & (column < JOB.k - start)
    return tl.load(x + (origin[:, None] * JOB.pitch + column) + start, wanted, 0.0)


@triton.jit
def load_tokens(
    x: tl.tensor, origin: tl.tensor, live: tl.tensor, step: tl.tensor, JOB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[tokens, depth] inputs, from the rows `origin`."""
    start = step * TILE.depth
    if JOB.decode == "bf16" and not JOB.wgmma:
        HALF: tl.constexpr = TILE.depth // 2
        first = _gather(x, origin, live, start, HALF, JOB, TILE)
        second = _gather(x, origin, live, start + HALF, HALF, JOB, TILE)
        return mxfp4.by_fours(tl.join(first, second).permute(0, 2, 1))
    else:
        return _gather(x, origin, live, start, TILE.depth, JOB, TILE)


@triton.jit
def load_scales(
    x_scale: tl.tensor, w_scale: tl.tensor, origins: tl.tuple, lives: tl.tuple, expert: tl.tensor, output: tl.tensor,
    step: tl.tensor, JOB: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A step's FP8 scales: those of each band's tokens, and any of the weights (gate and up, or just one)."""
    tokens, weights = (), ()
    for band in tl.static_range(len(origins)):
        at = origins[band] if JOB.scale_per_token else origins[band] * JOB.panels + step
        tokens += (tl.load(x_scale + at, lives[band], 0),)
    if w_scale is not None:
        pair = w_scale + ((expert * ((JOB.n + 255) // 256) + output // 256) * JOB.panels + step) * 2
        weights = (tl.load(pair + output // 128 % 2),) if JOB.activation is None else (tl.load(pair), tl.load(pair + 1))
    return tokens, weights


@triton.jit
def scale_of(scales: tl.tuple, band: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """What a band's FP8 product is multiplied by."""
    tokens, weights = scales
    scale = tl.expand_dims(tokens[band], 1 if TILE.tokens_left else 0)
    if len(weights) == 2:
        is_up = tl.expand_dims(tl.arange(0, TILE.outputs) & 8 != 0, 0 if TILE.tokens_left else 1)
        scale *= tl.where(is_up, weights[1], weights[0])
    elif len(weights) == 1:
        scale *= weights[0]
    return scale


@triton.jit
def load_weights(
    w: tl.tensor, w_scale: tl.tensor, expert: tl.tensor, output: tl.tensor, step: tl.tensor,
    JOB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """[outputs, depth] weights, and any MXFP4 scales that are not yet in them."""
    ROWS: tl.constexpr = TILE.outputs
    PANELS: tl.constexpr = TILE.depth // JOB.panel
    EVEN: tl.constexpr = JOB.panels % PANELS == 0
    N: tl.constexpr = JOB.n
    row, left = (expert * JOB.panels + step * PANELS) * N + output, JOB.panels - step * PANELS
    at, panel, scales = row.to(tl.int64), tl.arange(0, PANELS)[:, None], 1.0
    if JOB.decode == "native":
        weights = _side_by_side(w, at, N, left, ROWS, PANELS, 32, EVEN)
        scales = _side_by_side(w_scale, at, N, left, ROWS, PANELS, 2, EVEN)
    elif JOB.decode == "bf16":
        words = _load(w + at * 8, panel, tl.arange(0, ROWS * 8)[None, :], N * 8, left, EVEN)
        start = (w_scale + at * 2).to(tl.pointer_type(tl.int32))
        exponents = _load(start, panel, tl.arange(0, ROWS // 2)[None, :], N // 2, left, EVEN)
        weights = mxfp4.through_bf16(words, exponents)
        if not JOB.wgmma:
            weights = mxfp4.by_fours(weights.reshape(ROWS, 2, TILE.depth // 2))
    elif JOB.decode == "fp8":
        words = _load(w + at * 16, panel, tl.arange(0, ROWS * 16)[None, :], N * 16, left, EVEN)
        byte = tl.arange(0, ROWS * 16)  # each lane loads its row's scales itself, so they never pass through LDS
        offsets = tl.max_contiguous(byte // 256 * 64 + byte % 64, 4)
        exponents = _load(w_scale + at * 4, panel, offsets[None, :], N * 4, left, EVEN)
        weights = mxfp4.through_fp8(words, exponents, tl.float8e4b8 if JOB.fnuz else tl.float8e4nv)
    else:
        weights = w.load([row, 0]) if TILE.descriptors else _side_by_side(w, at, N, left, ROWS, PANELS, JOB.panel, EVEN)
    return weights, scales


@triton.jit
def multiply(
    acc: tl.tensor, x: tl.tensor, weights: tl.tensor, scales: tl.tensor, JOB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`acc` is [tokens, outputs] if the tokens are the left operand, else [outputs, tokens]."""
    a, b = (x, weights.T) if TILE.tokens_left else (weights, x.T)
    if JOB.decode == "native":
        acc = tl.dot_scaled(a, scales, "e2m1", b, None, "bf16", acc, fast_math=True)
    elif x.dtype.is_fp8():
        # Hopper's FP8 matrix units keep fewer bits than float32, so each step's product is added outside them.
        terms = [dot(a, b, None), scales, acc]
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
