"""Packing MXFP4 weights, and turning them into bfloat16 in registers, in the orders of `fragments.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.kernels.gemm import fragments, panels
from rtp_llm_mori.kernels.gemm.repack import Arrange, by_expert, to_panels
from rtp_llm_mori.kernels.runtime.arch import Decode
from rtp_llm_mori.kernels.runtime.interpreter import INTERPRETED, truncate


def pack(
    values: Tensor, scale: Tensor, arrange: Arrange, decode: Decode, panel: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The values, block scales and row scales of a `PackedMatrix`."""
    # A decoded code is far smaller than its value, and its scale makes up for that. A row whose largest
    # scale would then overflow gives up a power of two, which the epilogue puts back.
    lift, ceiling = {Decode.BF16: (126, 128), Decode.FP8: (0, 247), Decode.NATIVE: (0, 252)}[decode]
    excess = (scale.amax(2, keepdim=True).short() - ceiling).clamp(min=-1)
    # Triton's `dot_scaled` may read the scale byte 0 as zero, so there a row that has one takes a power of two.
    excess = excess.where((scale.amin(2, keepdim=True) == 0) & (decode is Decode.NATIVE), excess.clamp(min=0))
    shifted = (scale.short() + lift - excess).clamp(min=0).byte()

    def words(expert: Tensor) -> Tensor:
        packed = to_panels(arrange(expert), panel // 2)
        if decode is Decode.NATIVE:  # sixteen rows, and a panel is (group, lane) words
            return packed.view(torch.int32).reshape(-1, 16, 4, 4).permute(0, 3, 1, 2).reshape(len(packed), -1)
        return to_words(packed, decode)

    def scales(expert: Tensor) -> Tensor:
        packed = to_panels(arrange(expert), panel // MX_BLOCK_SIZE)
        return fragments.mma_scale_bytes(packed.unsqueeze(2), 7) if decode is Decode.BF16 else packed

    row_scale = arrange((excess[..., 0].int() + 127 << 23).view(torch.float32)) if excess.any() else None
    return by_expert(words, values), by_expert(scales, shifted), row_scale


def to_words(packed: Tensor, decode: Decode) -> Tensor:
    """Panels of E2M1 pairs as the decoder reads them."""
    codes = torch.stack([packed & 15, packed >> 4], -1).int()
    return (_bf16_words if decode is Decode.BF16 else _fp8_words)(codes).reshape(len(packed), -1)


def _bf16_words(codes: Tensor) -> Tensor:
    """Panels of 64 codes as `through_bf16` reads them."""
    codes = fragments.mma_codes(codes)
    placed = (codes[:3] & 8) << 12 | (codes[:3] & 7) << 6
    sign, high, middle, low = (codes[3] >> bit & 1 for bit in (3, 2, 1, 0))
    spare = sign << 14 | (high ^ low) << 13 | low << 11 | middle << 10  # decoding adds `low` to the bit of `high`
    halves = placed[0] | placed[1] >> 3 | placed[2] >> 6 | spare
    return halves[0] | halves[1] << 16


def _fp8_words(codes: Tensor) -> Tensor:
    """Panels of 128 codes as `through_fp8` reads them."""
    codes = codes.where(codes != 8, 0)  # minus zero would read as FNUZ's NaN
    first, second = fragments.mfma_codes(codes)
    packed = (first & 8) << 4 | (first & 7) << 2 | (second & 8) << 2 | (second & 4) << 4 | second & 3
    return packed.byte().contiguous().view(torch.int32)


@triton.jit
def load(
    w: tl.tensor, w_scale: tl.tensor, row: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A step's weights, and any scales that are not yet in them."""
    words, scales = fragments.load_words(w, row, left, PARAMS, TILE), 1.0
    if PARAMS.decode == "native":
        start = (w_scale + row * 4).to(tl.pointer_type(tl.int32))
        exponents = panels.load(start, tl.arange(0, TILE.block_n), PARAMS.n, left, PARAMS, TILE)
        weights, scales = for_dot_scaled(words, exponents)
    elif PARAMS.decode == "bf16":
        exponents = fragments.load_mma_scales(w_scale, row, left, 1, PARAMS, TILE)
        scale = fragments.spread_scale_bytes(exponents, 0x7F807F80, 0)
        weights = through_bf16(words, scale, scale)
    else:
        exponents = fragments.load_mfma_scales(w_scale, row, left, 4, 4, PARAMS, TILE).to(tl.uint32)
        weights = through_fp8(words, exponents << 23, PARAMS)
    return weights, scales


@triton.jit
def for_dot_scaled(words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Codes and scales as `dot_scaled` takes them. Loaded as bytes, both would cross LDS, the scales in small loads."""
    PANELS: tl.constexpr = scales.shape[0]
    ROWS: tl.constexpr = scales.shape[1]
    # (panel, sixteen rows, lane, row, group, byte)
    codes = fragments.bytes_of(words).reshape(PANELS, ROWS // 16, 4, 16, 4, 4).permute(1, 3, 0, 4, 2, 5)
    scales = fragments.bytes_of(scales).reshape(PANELS, ROWS, 4).permute(1, 0, 2)
    return codes.reshape(ROWS, PANELS * 64), scales.reshape(ROWS, PANELS * 4)


@triton.jit
def _scaled_pair(bits: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The two bfloat16 numbers in bits 15, 8, 7 and 6 of each half word, times `scale`."""
    bits &= 0x81C081C0
    if INTERPRETED:
        factor = (scale.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        low, high = (bits << 16).to(tl.float32, bitcast=True), (bits >> 16 << 16).to(tl.float32, bitcast=True)
        low, high = truncate(low * factor), truncate(high * factor)
    else:
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 scale, zero, pair; mov.b32 scale, {$3, $3}; mov.b32 zero, 0x80008000;
            fma.rn.bf16x2 pair, $2, scale, zero; mov.b32 {$0, $1}, pair; }""",
            "=h,=h,r,h",
            [bits, scale],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    return tl.join(low, high)


@triton.jit
def through_bf16(words: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """A code's bits, put at 15, 8, 7 and 6, are the bfloat16 number 2^-126 times its value.

    Each half word holds four codes. Three need a shift at most; the fourth lies in the bits left over,
    and one multiplication moves them all. `first` scales a group's first 16 values, and `second` its others.
    """
    words = fragments.by_thread(words)
    return fragments.in_mma_order(
        _scaled_pair(words, first),
        _scaled_pair(words << 3, first),
        _scaled_pair(words << 6, second),
        _scaled_pair((words >> 5 & 0x03600360) * 69, second),
    )


@triton.jit
def by_fours(halves: tl.tensor) -> tl.tensor:
    """[rows, 2, block_k / 2] to [rows, block_k], taking two columns from each half in turn.

    For mma.sync Triton gives a thread four columns in a row, and two instructions take two each. In this order
    each instruction reads one half, whose registers are already next to each other.
    """
    ROWS: tl.constexpr = halves.shape[0]
    HALF: tl.constexpr = halves.shape[2]
    return halves.reshape(ROWS, 2, HALF // 2, 2).permute(0, 2, 1, 3).reshape(ROWS, 2 * HALF)


@triton.jit
def through_fp8(words: tl.tensor, scale_bits: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """A code's bits, put at 7, 4, 3 and 2, are an FP8 number, which the hardware converts to float32.

    It is for chips that cannot multiply bfloat16. Each byte holds a second code in the bits left over.
    """
    values = fragments.fp8_bytes(words & 0x9C9C9C9C, words << 2 & 0x8C8C8C8C | words >> 2 & 0x10101010, PARAMS)
    # That number is 2^-6 times the code's value, or 2^-7 times in FNUZ.
    scale = (scale_bits + ((7 if PARAMS.fnuz else 6) << 23)).to(tl.float32, bitcast=True)
    return fragments.in_mfma_order(truncate(values * fragments.for_each_byte(scale)))
