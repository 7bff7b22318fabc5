"""Packing NVFP4 weights, and turning them into bfloat16 in registers, exactly.

The codes are laid out and decoded as MXFP4's are. A block scale is stored as five bits of exponent and three of
significand, in which every E4M3 number is normal, so a shift makes it a wider float. The global scale is the row's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats import Matrix
from rtp_llm_mori.formats.nvfp4 import NV_BLOCK_SIZE
from rtp_llm_mori.kernels.gemm import fragments, mxfp4
from rtp_llm_mori.kernels.gemm.repack import Arrange, by_expert, to_panels
from rtp_llm_mori.kernels.runtime.arch import Decode

BIAS = tl.constexpr(16)  # of the stored exponent
SHORTFALL = tl.constexpr(13)  # decoded weights are too small by this power of two, which the row scale puts back


def pack(matrix: Matrix, arrange: Arrange, decode: Decode, panel: int) -> tuple[Tensor, Tensor, Tensor]:
    """The values, block scales and row scales of a `PackedMatrix`."""
    values, scale, _, global_scale = matrix
    if scale is None or global_scale is None:
        raise ValueError("NVFP4 weights need their scales")

    def words(codes: Tensor, scales: Tensor) -> Tensor:
        # The stored scale has no sign and no zero, so the codes take those.
        blocks, scales = codes.unflatten(2, (-1, NV_BLOCK_SIZE // 2)), scales.float().unsqueeze(3)
        codes = (blocks.where(scales > 0, blocks ^ 0x88) * (scales != 0)).flatten(2)
        return mxfp4.to_words(to_panels(arrange(codes), panel // 2), decode)

    def scale_bytes(scales: Tensor) -> Tensor:
        stored = (scales.float().abs().view(torch.int32) >> 20) - (127 - BIAS.value << 3)
        packed = to_panels(arrange(stored.clamp(min=0).byte()), panel // NV_BLOCK_SIZE).unflatten(1, (-1, 2))
        if decode is Decode.BF16:
            return fragments.mma_scale_bytes(packed, 4)
        return packed.unflatten(0, (-1, 16)).permute(0, 3, 1, 2).reshape(len(packed), -1)

    row_scale = global_scale.repeat_interleave(values.shape[1] // global_scale.shape[1], 1) * 2.0**SHORTFALL.value
    return by_expert(words, values, scale), by_expert(scale_bytes, scale), arrange(row_scale)


@triton.jit
def load(
    w: tl.tensor, w_scale: tl.tensor, row: tl.tensor, left: tl.tensor, PARAMS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A step's weights."""
    words = fragments.load_words(w, row, left, PARAMS, TILE)
    if PARAMS.decode == "bf16":
        scales = fragments.load_mma_scales(w_scale, row, left, 2, PARAMS, TILE)
        first, second = scales.reshape(words.shape[0], TILE.block_n // 2, 2).split()
        # The three high bits of the exponent are set, to make up for the 2^-126 in a decoded code.
        first = fragments.spread_scale_bytes(first, 0x0FF00FF0, 0x70007000)
        return mxfp4.through_bf16(words, first, fragments.spread_scale_bytes(second, 0x0FF00FF0, 0x70007000))
    else:
        scales = fragments.load_mfma_scales(w_scale, row, left, 4, 2, PARAMS, TILE).to(tl.uint32)
        return mxfp4.through_fp8(words, (scales << 20) + ((127 - BIAS - SHORTFALL) << 23), PARAMS)
