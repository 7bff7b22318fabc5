"""The body of the GEMM's mainloop: loading tokens and scales, and multiplying them by weights."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from rtp_llm_mori.kernels.gemm import mxfp4
from rtp_llm_mori.kernels.runtime.interpreter import dot


@triton.jit
def _gather(
    x: tl.tensor, origin: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, PARAMS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = tl.arange(0, WIDTH)[None, :]
    wanted = live[:, None] if PARAMS.k % TILE.block_k == 0 else live[:, None] & (column < PARAMS.k - start)
    return tl.load(x + (origin[:, None] * PARAMS.pitch + column) + start, wanted, 0.0)


@triton.jit
def load_tokens(
    x: tl.tensor, origin: tl.tensor, live: tl.tensor, step: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[block_m, block_k] inputs, from the rows `origin`."""
    start = step * TILE.block_k
    if PARAMS.decode == "bf16" and not PARAMS.wgmma:
        HALF: tl.constexpr = TILE.block_k // 2
        first = _gather(x, origin, live, start, HALF, PARAMS, TILE)
        second = _gather(x, origin, live, start + HALF, HALF, PARAMS, TILE)
        return mxfp4.by_fours(tl.join(first, second).permute(0, 2, 1))
    elif PARAMS.cdna and TILE.swap_ab:  # an operand that is transposed after its load would get unswizzled LDS
        column = tl.arange(0, TILE.block_k)[:, None]
        wanted = live[None, :] if PARAMS.k % TILE.block_k == 0 else live[None, :] & (column < PARAMS.k - start)
        return tl.load(x + (origin[None, :] * PARAMS.pitch + column) + start, wanted, 0.0).T
    else:
        return _gather(x, origin, live, start, TILE.block_k, PARAMS, TILE)


@triton.jit
def load_scales(
    x_scale: tl.tensor, w_scale: tl.tensor, origins: tl.tuple, lives: tl.tuple, expert: tl.tensor, output: tl.tensor,
    step: tl.tensor, PARAMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A step's FP8 scales: those of each M split's tokens, and any of the weights (gate and up, or just one)."""
    tokens, weights = (), ()
    for split in tl.static_range(len(origins)):
        at = origins[split] if PARAMS.scale_per_token else origins[split] * PARAMS.panels + step
        tokens += (tl.load(x_scale + at, lives[split], 0),)
    if w_scale is not None:
        pair = w_scale + ((expert * ((PARAMS.n + 255) // 256) + output // 256) * PARAMS.panels + step) * 2
        weights = (tl.load(pair), tl.load(pair + 1)) if PARAMS.gated else (tl.load(pair + output // 128 % 2),)
    return tokens, weights


@triton.jit
def scale_of(scales: tl.tuple, split: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """What an M split's FP8 product is multiplied by."""
    tokens, weights = scales
    scale = tl.expand_dims(tokens[split], 0 if TILE.swap_ab else 1)
    if len(weights) == 2:
        is_up = tl.expand_dims(tl.arange(0, TILE.block_n) & 8 != 0, 1 if TILE.swap_ab else 0)
        scale *= tl.where(is_up, weights[1], weights[0])
    elif len(weights) == 1:
        scale *= weights[0]
    return scale


@triton.jit
def multiply(
    acc: tl.tensor, x: tl.tensor, weights: tl.tensor, scales: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`acc` is [block_m, block_n], or its transpose with `swap_ab`."""
    a, b = (weights, x.T) if TILE.swap_ab else (x, weights.T)
    if PARAMS.decode == "native":
        acc = tl.dot_scaled(a, scales, "e2m1", b, None, "bf16", acc, fast_math=True)
    elif x.dtype.is_fp8() and scales is not None:
        # Hopper's FP8 matrix units keep fewer bits than float32, so each step's product is added outside them.
        terms = [dot(a, b, None), scales, acc]
        if PARAMS.wgmma:  # pinned in place, or it sinks below the next split's product and both need registers
            acc = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, tl.float32, False, 1)
        else:
            acc = tl.fma(terms[0], terms[1], terms[2])
    else:
        acc = dot(a, b, acc)
    return acc


@triton.jit
def settle(accs: tl.tuple, PARAMS: tl.constexpr) -> tl.tuple:
    """Using the sums makes a step wait for them.

    Otherwise the next one decodes into registers that wgmma may still be reading, which now and then gives wrong
    sums (triton-lang/triton#9433).
    """
    settled = ()
    for split in tl.static_range(len(accs)):
        acc = accs[split]
        if PARAMS.decode is not None and PARAMS.wgmma:
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)
        settled += (acc,)
    return settled
