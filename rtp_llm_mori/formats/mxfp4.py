"""MXFP4 in plain torch. Nothing here reads a device tensor on the host."""

from functools import cache

import torch
from torch import Tensor

from rtp_llm_mori.formats.base import MX_BLOCK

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
