"""MXFP4 and FP8 in plain torch. Nothing here reads a device tensor on the host."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats import FP8_BLOCK, MX_BLOCK

E8M0_NAN = 255
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_MAX_EXPONENT = 2


def quantize_mxfp4(values: Tensor, *, clip: bool = True) -> tuple[Tensor, Tensor]:
    """[..., N] to uint8 codes [..., N / 2] and scales [..., N / 32], by the OCP MX specification, section 6.3.

    A block that holds NaN or an infinity gets the NaN scale. The specification's scale clips a block's
    largest values by up to a quarter; without `clip` it is the smallest that clips none, as AITER's is.
    """
    if values.shape[-1] % MX_BLOCK:
        raise ValueError(f"MXFP4 needs a width that is a multiple of {MX_BLOCK}, not {values.shape[-1]}")
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    # float32 and E8M0 have the same bias, so the largest value's exponent field gives the scale.
    largest = blocks.abs().amax(-1).view(torch.int32)
    exponent = largest >> 23 & 0xFF
    scale = exponent - _E2M1_MAX_EXPONENT
    if not clip:
        scale += largest & 0x7FFFFF > 0x400000  # a significand above 1.5 would be scaled past 6
    scale.clamp_(min=0)
    size = blocks.abs().mul_((254 - scale << 23).view(torch.float32).unsqueeze(-1))
    # Codes are evenly spaced below 2, from 2 to 4 and above 4, ever wider, so the least of the three counts holds.
    # `round` ties to the even one.
    codes = (size * 2).round_().clamp_(max=size.round().add_(2)).clamp_(max=size.mul_(0.5).round_().add_(4))
    codes = codes.nan_to_num_(0).clamp_(max=7).byte().add_(blocks.signbit(), alpha=8).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, scale.masked_fill_(exponent == 0xFF, E8M0_NAN).byte()


def dequantize_mxfp4(codes: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Exact, for bfloat16 and wider."""
    pairs = _value_pairs(codes.device, dtype).index_select(0, codes.flatten().int()).view(dtype)
    factors = scale.view(torch.float8_e8m0fnu).to(dtype)
    return pairs.view(*scale.shape, MX_BLOCK).mul_(factors.unsqueeze(-1)).flatten(-2)


@cache
def _value_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each byte's two values as one wide element, which makes the look-up a flat gather."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    pairs = torch.tensor([(low, high) for high in values for low in values], dtype=dtype, device=device)
    return pairs.view({2: torch.int32, 4: torch.int64, 8: torch.complex128}[dtype.itemsize]).flatten()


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
