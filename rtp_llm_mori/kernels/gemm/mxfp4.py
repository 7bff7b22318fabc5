"""Packing MXFP4 weights, and turning them into bfloat16 in registers.

Each word holds the eight values that one thread gives the matrix instruction for one row and group of
32, so the reshapes and permutations here only rename registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.kernels.gemm import panels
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
        codes = torch.stack([packed & 15, packed >> 4], -1).int()
        return (_bf16_words if decode is Decode.BF16 else _fp8_words)(codes).reshape(len(packed), -1)

    def scales(expert: Tensor) -> Tensor:
        packed = to_panels(arrange(expert), panel // MX_BLOCK_SIZE)
        return _bf16_scales(packed) if decode is Decode.BF16 else packed

    row_scale = arrange((excess[..., 0].int() + 127 << 23).view(torch.float32)) if excess.any() else None
    return by_expert(words, values), by_expert(scales, shifted), row_scale


def _bf16_words(codes: Tensor) -> Tensor:
    """Panels of 64 codes as `through_bf16` reads them."""
    # Sixteen rows are (half, row) and a panel is (group, code, lane, half word).
    codes = codes.reshape(-1, 2, 8, 2, 4, 4, 2).permute(4, 6, 0, 2, 5, 1, 3)
    placed = (codes[:3] & 8) << 12 | (codes[:3] & 7) << 6
    sign, high, middle, low = (codes[3] >> bit & 1 for bit in (3, 2, 1, 0))
    spare = sign << 14 | (high ^ low) << 13 | low << 11 | middle << 10  # decoding adds `low` to the bit of `high`
    halves = placed[0] | placed[1] >> 3 | placed[2] >> 6 | spare
    return halves[0] | halves[1] << 16


def _bf16_scales(scales: Tensor) -> Tensor:
    """A word for rows r and r + 8, turned so that two of its four bytes lie where bfloat16 has its exponent."""
    words = scales.reshape(-1, 2, 8, 2).transpose(1, 2).reshape(-1, 4).view(torch.int32)
    return (words << 7 | words >> 25 & 127).view(torch.uint8).reshape(-1, 2)


def _fp8_words(codes: Tensor) -> Tensor:
    """Panels of 128 codes as `through_fp8` reads them."""
    codes = codes.where(codes != 8, 0)  # minus zero would read as FNUZ's NaN
    # Sixteen rows, and a panel is (group, lane, code, byte).
    first, second = codes.reshape(-1, 16, 4, 4, 2, 4).permute(4, 0, 3, 1, 2, 5)
    packed = (first & 8) << 4 | (first & 7) << 2 | (second & 8) << 2 | (second & 4) << 4 | second & 3
    return packed.byte().contiguous().view(torch.int32)


@triton.jit
def load(
    w: tl.tensor, w_scale: tl.tensor, row: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A step's weights, and any scales that are not yet in them."""
    BLOCK_N: tl.constexpr = TILE.block_n
    N: tl.constexpr = PARAMS.n
    scales = 1.0
    if PARAMS.decode == "native":
        words = panels.load(w + row * 16, tl.arange(0, BLOCK_N * 16), N * 16, left, PARAMS, TILE)
        start = (w_scale + row * 4).to(tl.pointer_type(tl.int32))
        weights, scales = for_dot_scaled(words, panels.load(start, tl.arange(0, BLOCK_N), N, left, PARAMS, TILE))
    elif PARAMS.decode == "bf16":
        words = panels.load(w + row * 8, tl.arange(0, BLOCK_N * 8), N * 8, left, PARAMS, TILE)
        start = (w_scale + row * 2).to(tl.pointer_type(tl.int32))
        weights = through_bf16(words, panels.load(start, tl.arange(0, BLOCK_N // 2), N // 2, left, PARAMS, TILE))
        if not PARAMS.wgmma:
            weights = by_fours(weights.reshape(BLOCK_N, 2, TILE.block_k // 2))
    else:
        words = panels.load(w + row * 16, tl.arange(0, BLOCK_N * 16), N * 16, left, PARAMS, TILE)
        byte = tl.arange(0, BLOCK_N * 16)  # each lane loads its row's scales itself, so they never pass through LDS
        offsets = tl.max_contiguous(byte // 256 * 64 + byte % 64, 4)
        exponents = panels.load(w_scale + row * 4, offsets, N * 4, left, PARAMS, TILE)
        weights = through_fp8(words, exponents, tl.float8e4b8 if PARAMS.fnuz else tl.float8e4nv)
    return weights, scales


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    """Two more dimensions of 2, for each word's bytes in order."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    return tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))


@triton.jit
def for_dot_scaled(words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Codes and scales as `dot_scaled` takes them. Loaded as bytes, both would cross LDS, the scales in small loads."""
    PANELS: tl.constexpr = scales.shape[0]
    ROWS: tl.constexpr = scales.shape[1]
    # (panel, sixteen rows, lane, row, group, byte)
    codes = _bytes(words).reshape(PANELS, ROWS // 16, 4, 16, 4, 4).permute(1, 3, 0, 4, 2, 5)
    scales = _bytes(scales).reshape(PANELS, ROWS, 4).permute(1, 0, 2)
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
def through_bf16(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """A code's bits, put at 15, 8, 7 and 6, are the bfloat16 number 2^-126 times its value.

    Each half word holds four codes. Three need a shift at most; the fourth lies in the bits left over,
    and one multiplication moves them all.
    """
    PANELS: tl.constexpr = words.shape[0]
    ROWS: tl.constexpr = words.shape[1] // 8
    words = words.to(tl.uint32, bitcast=True).reshape(PANELS, ROWS // 16, 8, 4, 4)
    scales = scales.to(tl.uint32, bitcast=True)
    scales = tl.join(scales, scales >> 8 | scales << 24) & 0x7F807F80
    scales = tl.join(scales.to(tl.int16), (scales >> 16).to(tl.int16))
    scale = scales.permute(0, 1, 3, 2).reshape(PANELS, ROWS // 16, 8, 1, 4)
    even = tl.join(_scaled_pair(words, scale), _scaled_pair(words << 6, scale))
    odd = tl.join(_scaled_pair(words << 3, scale), _scaled_pair((words >> 5 & 0x03600360) * 69, scale))
    # (panel, sixteen rows, row, lane, half of the rows, group, half word, upper code, odd code)
    values = tl.join(even, odd).reshape(PANELS, ROWS // 16, 8, 4, 2, 2, 2, 2, 2)
    return values.permute(1, 4, 2, 0, 5, 7, 8, 3, 6).reshape(ROWS, PANELS * 64)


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
def through_fp8(words: tl.tensor, scales: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """A code's bits, put at 7, 4, 3 and 2, are an FP8 number, which the hardware converts to float32.

    It is for chips that cannot multiply bfloat16. Each byte holds a second code in the bits left over.
    """
    PANELS: tl.constexpr = words.shape[0]
    ROWS: tl.constexpr = words.shape[1] // 16
    words = words.to(tl.uint32, bitcast=True)
    codes = tl.join(words & 0x9C9C9C9C, words << 2 & 0x8C8C8C8C | words >> 2 & 0x10101010)
    if FP8.is_fp8e4b8() and not INTERPRETED:  # an empty instruction, which keeps LLVM from masking byte by byte
        codes = tl.inline_asm_elementwise("", "=v,0", [codes], tl.uint32, is_pure=True, pack=1)
    codes = _bytes(codes)
    scale = ((scales.to(tl.uint32) + (FP8.exponent_bias - 1)) << 23).to(tl.float32, bitcast=True)
    for _ in tl.static_range(3):  # a broadcast would put the registers in an order that the conversion cannot use
        scale = tl.join(scale, scale)
    values = truncate(codes.to(FP8, bitcast=True).to(tl.float32) * scale)
    # (panel, sixteen rows, lane, row, group, code)
    return values.reshape(PANELS, ROWS // 16, 4, 16, 4, 8).permute(1, 3, 0, 4, 2, 5).reshape(ROWS, PANELS * 128)
