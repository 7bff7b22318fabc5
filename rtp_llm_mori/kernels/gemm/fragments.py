"""The orders in which 4-bit formats store their codes, so that decoding them only renames registers.

Each word holds the eight values that one thread gives the matrix instruction for one row and group of 32.
`Decode.BF16` is for NVIDIA's mma, and works on pairs of 16-bit numbers. `Decode.FP8` is for AMD's mfma, and works
on bytes. Each order has a function that packs and one that reads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.gemm import panels
from rtp_llm_mori.kernels.runtime.interpreter import INTERPRETED


def mma_codes(codes: Tensor) -> Tensor:
    """Panels of 64 codes to [4 pairs, 2 half words, words...]."""
    # Sixteen rows are (half, row) and a panel is (group, pair, lane, half word).
    return codes.reshape(-1, 2, 8, 2, 4, 4, 2).permute(4, 6, 0, 2, 5, 1, 3)


def mma_scale_bytes(scales: Tensor, turn: int) -> Tensor:
    """[rows, 2 groups, n] bytes to n words for rows r and r + 8, turned so that two bytes start at bit `turn`."""
    count = scales.shape[2]
    words = scales.reshape(-1, 2, 8, 2, count).permute(0, 2, 4, 1, 3).reshape(-1, 4).view(torch.int32)
    return (words << turn | words >> 32 - turn & (1 << turn) - 1).view(torch.uint8).reshape(-1, 2 * count)


def mfma_codes(codes: Tensor) -> Tensor:
    """Panels of 128 codes to [2 codes of a byte, words..., 4 bytes]."""
    # Sixteen rows, and a panel is (group, lane, code, byte).
    return codes.reshape(-1, 16, 4, 4, 2, 4).permute(4, 0, 3, 1, 2, 5)


@triton.jit
def load_words(w: tl.tensor, row: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[panels, words]."""
    WORDS: tl.constexpr = PARAMS.panel // 8
    words = panels.load(w + row * WORDS, tl.arange(0, TILE.block_n * WORDS), PARAMS.n * WORDS, left, PARAMS, TILE)
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def load_mma_scales(
    w_scale: tl.tensor, row: tl.tensor, left: tl.tensor, COUNT: tl.constexpr, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[panels, words], where rows r and r + 8 share COUNT words."""
    start = w_scale.to(tl.pointer_type(tl.int32)) + row // 2 * COUNT
    words = panels.load(start, tl.arange(0, TILE.block_n // 2 * COUNT), PARAMS.n // 2 * COUNT, left, PARAMS, TILE)
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def spread_scale_bytes(words: tl.tensor, MASK: tl.constexpr, FILL: tl.constexpr) -> tl.tensor:
    """One of `mma_scale_bytes`' words to four 16-bit numbers, shaped to broadcast over `by_thread`."""
    words = tl.join(words, words >> 8 | words << 24)
    if FILL and not INTERPRETED:  # left to itself, ptxas makes two instructions of it
        terms = [words, tl.cast(MASK, tl.uint32), tl.cast(FILL, tl.uint32)]
        words = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", terms, tl.uint32, True, 1)
    else:
        words = words & MASK | FILL
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return halves.permute(0, 1, 3, 2).reshape(words.shape[0], words.shape[1] // 8, 8, 1, 4)


@triton.jit
def by_thread(words: tl.tensor) -> tl.tensor:
    """(panel, sixteen rows, row, lane, half of the rows and group)"""
    return words.reshape(words.shape[0], words.shape[1] // 128, 8, 4, 4)


@triton.jit
def in_mma_order(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Each word's four pairs to [rows, columns]."""
    PANELS: tl.constexpr = first.shape[0]
    ROWS: tl.constexpr = first.shape[1] * 16
    # (panel, sixteen rows, row, lane, half of the rows, group, half word, upper pair, odd pair)
    values = tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(PANELS, ROWS // 16, 8, 4, 2, 2, 2, 2, 2)
    return values.permute(1, 4, 2, 0, 5, 7, 8, 3, 6).reshape(ROWS, PANELS * 64)


@triton.jit
def load_mfma_scales(
    w_scale: tl.tensor, row: tl.tensor, left: tl.tensor, GROUPS: tl.constexpr, SHARERS: tl.constexpr,
    PARAMS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From (sixteen rows, lanes that differ, row, GROUPS), where SHARERS of a row's four lanes have the same.

    Each lane loads its row's scales itself, so they never pass through LDS.
    """
    A_ROW: tl.constexpr = GROUPS * 4 // SHARERS
    index = tl.arange(0, TILE.block_n * 4 * GROUPS)
    offsets = tl.max_contiguous(index // (16 * GROUPS * SHARERS) * (16 * GROUPS) + index % (16 * GROUPS), GROUPS)
    return panels.load(w_scale + row * A_ROW, offsets, PARAMS.n * A_ROW, left, PARAMS, TILE)


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """Two more dimensions of 2, for each word's bytes in order."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    return tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))


@triton.jit
def fp8_bytes(first: tl.tensor, second: tl.tensor, PARAMS: tl.constexpr) -> tl.tensor:
    """Two words of FP8 numbers to [..., 2, 2, 2] in float32, which the hardware converts two at a time."""
    codes = tl.join(first, second)
    if PARAMS.cdna and not INTERPRETED:  # an empty instruction keeps LLVM from masking byte by byte
        codes = tl.inline_asm_elementwise("", "=v,0", [codes], tl.uint32, is_pure=True, pack=1)
    return bytes_of(codes).to(tl.float8e4b8 if PARAMS.fnuz else tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def for_each_byte(scale: tl.tensor) -> tl.tensor:
    """A broadcast would put the registers in an order that the conversion cannot use."""
    for _ in tl.static_range(3):
        scale = tl.join(scale, scale)
    return scale


@triton.jit
def in_mfma_order(values: tl.tensor) -> tl.tensor:
    """Each word's eight values to [rows, columns]."""
    PANELS: tl.constexpr = values.shape[0]
    ROWS: tl.constexpr = values.shape[1] // 16
    # (panel, sixteen rows, lane, row, group, code)
    return values.reshape(PANELS, ROWS // 16, 4, 16, 4, 8).permute(1, 3, 0, 4, 2, 5).reshape(ROWS, PANELS * 128)
