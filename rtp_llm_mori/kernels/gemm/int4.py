"""Packing INT4 weights, and turning them into the activations' dtype in registers, with one rounding.

The smallest floats are evenly spaced, so a masked nibble already is a float: a tiny multiple of its code. Each
row's scales are stored as large as they can be, which makes up for that, and the row scale puts the rest right.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats import Matrix
from rtp_llm_mori.formats.int4 import unpack_nibbles
from rtp_llm_mori.kernels.gemm import fragments
from rtp_llm_mori.kernels.gemm.repack import Arrange, by_expert, to_panels
from rtp_llm_mori.kernels.runtime.arch import Decode
from rtp_llm_mori.kernels.runtime.interpreter import INTERPRETED, narrow, truncate
from rtp_llm_mori.utils.intmath import cdiv


def pack(
    matrix: Matrix, arrange: Arrange, decode: Decode, panel: int, group_size: int, dtype: torch.dtype, fnuz: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The values, block scales and row scales of a `PackedMatrix`. Zero points lie with the scales."""
    values, scale, zero, _ = matrix
    if scale is None:
        raise ValueError("INT4 weights need their scales")
    # A code of 1 reads as 2^-unit, and the stored scales are below 2^top.
    unit, top = (9 + fnuz, 15) if decode is Decode.FP8 else (133, 127) if dtype == torch.bfloat16 else (24, 15)
    exponent = torch.maximum(scale.amax(2), -scale.amin(2)).float().frexp().exponent.clamp(-100, 100)
    groups = cdiv(values.shape[2] * 8, min(group_size, panel))  # a group longer than a panel is stored in each

    def words(expert: Tensor) -> Tensor:
        codes = unpack_nibbles(to_panels(arrange(expert), panel // 8))
        if decode is Decode.BF16:
            pairs = fragments.mma_codes(codes)
            packed = torch.stack([pairs[0] | pairs[1] << 4, pairs[2] | pairs[3] << 4]).movedim((1, 0), (-2, -1))
        else:
            first, second = fragments.mfma_codes(codes)
            packed = first | second << 4
        return packed.reshape(len(codes), -1).view(torch.int32)

    def scales(expert: Tensor, exponents: Tensor, zeros: Tensor | None = None) -> Tensor:
        parts = [(expert.float() * _power_of_two(-exponents).unsqueeze(2) * 2.0**top).to(dtype).view(torch.int16)]
        if zeros is not None and decode is Decode.BF16:  # negated, and as tiny as the codes
            parts.append(zeros.short() | -0x8000)
        elif zeros is not None:
            parts.append((zeros * -(2.0**-unit)).bfloat16().view(torch.int16))
        parts = [it.repeat_interleave(cdiv(group_size, panel), 2)[..., :groups] for it in parts]
        packed = torch.stack([to_panels(arrange(it), cdiv(panel, group_size)) for it in parts], 2)
        if decode is Decode.BF16:  # rows r and r + 8 share each word
            return packed.unflatten(0, (-1, 2, 8)).movedim(1, -1).reshape(len(packed), -1).view(dtype)
        return packed.flatten(1).view(dtype)

    block_scale = by_expert(scales, scale, exponent, *([] if zero is None else [zero]))
    return by_expert(words, values), block_scale, arrange(_power_of_two(exponent + unit - top))


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent + 127 << 23).view(torch.float32)


@triton.jit
def load(
    w: tl.tensor, w_scale: tl.tensor, row: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A step's weights."""
    DTYPE: tl.constexpr = w_scale.dtype.element_ty
    GROUPS: tl.constexpr = (PARAMS.panel + PARAMS.group_size - 1) // PARAMS.group_size
    words = fragments.load_words(w, row, left, PARAMS, TILE)
    if PARAMS.decode == "bf16":
        scales = fragments.load_mma_scales(w_scale, row, left, GROUPS * (1 + PARAMS.has_zeros), PARAMS, TILE)
        return _in_pairs(fragments.by_thread(words), scales, GROUPS, PARAMS.has_zeros, DTYPE)
    else:
        start = w_scale.to(tl.pointer_type(tl.uint32 if PARAMS.has_zeros else tl.uint16))
        scales = fragments.load_mfma_scales(start, row, left, GROUPS, 4, PARAMS, TILE)
        return _through_fp8(words, scales, GROUPS, PARAMS, DTYPE)


@triton.jit
def _in_pairs(
    words: tl.tensor, scales: tl.tensor, GROUPS: tl.constexpr, HAS_ZEROS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Each byte's high nibble reads as 16 times its code, so a word needs one shift for its four pairs."""
    ONE: tl.constexpr = 0x3F803F80 if DTYPE.is_bf16() else 0x3C003C00
    SIXTEENTH: tl.constexpr = 0x3D803D80 if DTYPE.is_bf16() else 0x2C002C00
    NOTHING: tl.constexpr = 0x80008000
    nibbles = (words & 0x000F000F, words & 0x00F000F0, words >> 8 & 0x000F000F, words >> 8 & 0x00F000F0)
    pairs = ()
    if HAS_ZEROS:
        scale, zero = scales.reshape(scales.shape[0], scales.shape[1] // 2, 2).split()
        scale, zero = _for_each_word(scale, GROUPS), _for_each_word(zero, GROUPS)
        for pair in tl.static_range(4):
            steps = _fma(nibbles[pair], tl.cast(SIXTEENTH if pair % 2 else ONE, tl.uint32), zero, DTYPE)
            pairs += (_fma_apart(steps, scale, tl.cast(NOTHING, tl.uint32), DTYPE),)  # type: ignore[assignment]
    else:  # eight times a scale is exact, so one instruction does it all
        high = _fma(scales, tl.cast(SIXTEENTH, tl.uint32), tl.cast(NOTHING, tl.uint32), DTYPE)
        offset = _fma(scales, tl.cast(0x80088008, tl.uint32), tl.cast(NOTHING, tl.uint32), DTYPE)
        low, high, offset = _for_each_word(scales, GROUPS), _for_each_word(high, GROUPS), _for_each_word(offset, GROUPS)
        for pair in tl.static_range(4):
            pairs += (_fma_apart(nibbles[pair], high if pair % 2 else low, offset, DTYPE),)  # type: ignore[assignment]
    return fragments.in_mma_order(*pairs)


@triton.jit
def _for_each_word(pairs: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Each half of a word, in both halves of its own, shaped to broadcast over `fragments.by_thread`."""
    PANELS: tl.constexpr = pairs.shape[0]
    ROWS: tl.constexpr = pairs.shape[1] // GROUPS
    if INTERPRETED:
        low, high = (pairs & 0xFFFF) * 0x10001, (pairs >> 16) * 0x10001
    else:  # in this form ptxas has the multiplication pick the half, for nothing
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b16 low, high; mov.b32 {low, high}, $2; mov.b32 $0, {low, low}; mov.b32 $1, {high, high}; }",
            "=r,=r,r", [pairs], (tl.uint32, tl.uint32), is_pure=True, pack=1,
        )  # fmt: skip
    if GROUPS == 1:
        low, high = tl.join(low, low), tl.join(high, high)
    return tl.join(low, high).reshape(PANELS, ROWS, 2, 2).permute(0, 1, 3, 2).reshape(PANELS, ROWS // 8, 8, 1, 4)


@triton.jit
def _half(pairs: tl.tensor, SHIFT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """In float32."""
    bits = (pairs >> SHIFT).to(tl.uint16)
    if DTYPE.is_bf16():
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return bits.to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """On words that each hold two numbers."""
    if INTERPRETED:
        low, high = _fma_apart(a, b, c, DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32).split()
        return low | high << 16
    else:
        CODE: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if DTYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)


@triton.jit
def _fma_apart(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The same, with the two results along a new axis."""
    if INTERPRETED:
        low = narrow(_half(a, 0, DTYPE) * _half(b, 0, DTYPE) + _half(c, 0, DTYPE), DTYPE)
        high = narrow(_half(a, 16, DTYPE) * _half(b, 16, DTYPE) + _half(c, 16, DTYPE), DTYPE)
    else:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [_fma(a, b, c, DTYPE)], (tl.int16, tl.int16), is_pure=True, pack=1
        )
        low, high = low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)
    return tl.join(low, high)


@triton.jit
def _through_fp8(
    words: tl.tensor, scales: tl.tensor, GROUPS: tl.constexpr, PARAMS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A nibble at the low end of a byte is an FP8 number. All is exact in float32 until the last rounding."""
    scale = _half(scales, 0, DTYPE)
    zero = _half(scales, 16, tl.bfloat16) if PARAMS.has_zeros else -8 * (2.0**-10 if PARAMS.fnuz else 2.0**-9)
    offset = zero * scale
    for _ in tl.static_range(2 - GROUPS // 2):
        scale, offset = tl.join(scale, scale), tl.join(offset, offset)
    scale = fragments.for_each_byte(scale.reshape(words.shape))
    offset = fragments.for_each_byte(offset.reshape(words.shape))
    values = tl.fma(fragments.fp8_bytes(words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F, PARAMS), scale, offset)
    if PARAMS.fnuz and DTYPE.is_bf16():
        # gfx942 cannot convert to bfloat16. Adding 2^16 times a number, and taking that off again, rounds it so.
        return fragments.in_mfma_order(truncate(tl.fma(values, -65536.0, tl.fma(values, 65536.0, values))))
    else:
        return fragments.in_mfma_order(narrow(values, DTYPE))
