"""FP8 in plain torch. Nothing here reads a device tensor on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats.base import FP8_BLOCK


def quantize_fp8(values: Tensor, block: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[R, N] to codes [R, N] and float32 scales [R, ceil(N / block)]."""
    width = values.shape[-1]
    blocks = F.pad(values.float(), (0, -width % block)).unflatten(-1, (-1, block))
    largest = torch.finfo(dtype).max
    scale = (blocks.abs().amax(-1) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scale.unsqueeze(-1)).clamp_(-largest, largest).flatten(-2)[..., :width]
    return codes.to(dtype).contiguous(), scale


def dequantize_fp8(codes: Tensor, scale: Tensor) -> Tensor:
    """[..., M, N] in float32. A scale covers one row or 128, and a whole row or 128 columns of it."""
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, codes.shape[axis]):
            scale = scale.repeat_interleave(FP8_BLOCK, axis).narrow(axis, 0, codes.shape[axis])
    return codes.float().mul_(scale)


def to_fnuz(codes: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Finite OCP FP8 as FNUZ, exactly: the same bits mean half as much, and minus zero is NaN there."""
    if codes.dtype == torch.float8_e4m3fnuz:
        return codes, scale
    bits = codes.view(torch.uint8)
    return bits.masked_fill(bits == 0x80, 0).view(torch.float8_e4m3fnuz), scale * 2


def to_encoding(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Finite FP8 weights in either encoding. OCP has every FNUZ value but some under 2^-6, which move by 2^-10."""
    return to_fnuz(codes, scale) if dtype == torch.float8_e4m3fnuz else (codes.to(dtype), scale)
