"""MXFP8: E4M3 codes, and one E8M0 scale byte for 32. Activations and dense layers come in it, but not experts."""

import torch
from torch import Tensor

from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE


def quantize_mxfp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """[..., N] to codes, and the smallest scales [..., N / 32] that clip nothing."""
    blocks, dtype = values.float().unflatten(-1, (-1, MX_BLOCK_SIZE)), torch.float8_e4m3fn
    scale = (blocks.abs().amax(-1) / torch.finfo(dtype).max).log2().ceil().clamp(min=-126).exp2()
    return (blocks / scale.unsqueeze(-1)).flatten(-2).to(dtype), scale.to(torch.float8_e8m0fnu).view(torch.uint8)


def dequantize_mxfp8(codes: Tensor, scale: Tensor) -> Tensor:
    """In float32."""
    factors = scale.view(torch.float8_e8m0fnu).float().unsqueeze(-1)
    return codes.float().unflatten(-1, (-1, MX_BLOCK_SIZE)).mul_(factors).flatten(-2)
