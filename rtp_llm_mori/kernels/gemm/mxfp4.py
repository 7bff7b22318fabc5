"""Turning MXFP4 tiles into bfloat16 in registers. `repack.py` packs what these unpack.

Each word holds the eight values that one thread gives the matrix instruction for one row and group of
32, so the reshapes and permutations here only rename registers.
"""

import triton
import triton.language as tl

from rtp_llm_mori.kernels.runtime.interpreter import INTERPRETED, truncate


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
    even = tl.join(codes.to(tl.uint8), (codes >> 16).to(tl.uint8))
    codes = tl.join(even, tl.join((codes >> 8).to(tl.uint8), (codes >> 24).to(tl.uint8)))
    scale = ((scales.to(tl.uint32) + (FP8.exponent_bias - 1)) << 23).to(tl.float32, bitcast=True)
    for _ in tl.static_range(3):  # a broadcast would put the registers in an order that the conversion cannot use
        scale = tl.join(scale, scale)
    values = truncate(codes.to(FP8, bitcast=True).to(tl.float32) * scale)
    # (panel, sixteen rows, lane, row, group, code)
    return values.reshape(PANELS, ROWS // 16, 4, 16, 4, 8).permute(1, 3, 0, 4, 2, 5).reshape(ROWS, PANELS * 128)
