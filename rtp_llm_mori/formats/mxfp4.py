"""MXFP4: two E2M1 codes a byte, the low nibble first, and one E8M0 scale byte for 32 values."""

import math
from functools import cache
from typing import cast

import torch
from torch import Tensor

from rtp_llm_mori.formats.base import Format, Matrix, MatrixShape

MX_BLOCK_SIZE = 32
E8M0_NAN = 255
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_MAX_EXPONENT = 2


class Mxfp4(Format):
    packed_as = torch.uint8

    def matches(self, gate_up: Matrix, down: Matrix) -> bool:
        return gate_up.values.dtype == torch.uint8

    def shapes(self, shape: MatrixShape) -> dict[str, tuple[int, ...]]:
        projections, rows, columns = shape
        if rows % MX_BLOCK_SIZE or columns % MX_BLOCK_SIZE:
            raise ValueError(f"MXFP4 needs sizes that are multiples of {MX_BLOCK_SIZE}, not {columns} and {rows}")
        return {"values": (projections * rows, columns // 2), "scale": (projections * rows, columns // MX_BLOCK_SIZE)}

    def validate(self, name: str, matrix: Matrix) -> Matrix:
        scale = cast(Tensor, matrix.scale)
        if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise ValueError(f"{name}_scale is {scale.dtype}; MXFP4 scales are E8M0 bytes, as uint8")
        scale = scale.view(torch.uint8)
        if (scale == E8M0_NAN).any():
            raise ValueError(f"{name}_scale holds NaN or an infinity; the checkpoint is damaged")
        return Matrix(matrix.values, scale)

    def dequantize(self, matrix: Matrix, projections: int, dtype: torch.dtype) -> Tensor:
        exact = dtype if self.is_exact_in(dtype) else torch.float32
        return dequantize_mxfp4(matrix.values, cast(Tensor, matrix.scale), exact).to(dtype)

    def is_exact_in(self, dtype: torch.dtype) -> bool:
        return dtype in (torch.bfloat16, torch.float32)

    def random(self, shape: MatrixShape, generator: torch.Generator) -> Matrix:
        codes, scale = (
            torch.empty(it, dtype=torch.uint8, device=generator.device) for it in self.shapes(shape).values()
        )
        middle = 125 - round(math.log2(shape.columns) / 2)
        return Matrix(
            codes.random_(256, generator=generator), scale.random_(middle - 1, middle + 2, generator=generator)
        )


MXFP4 = Mxfp4("mxfp4", bits=4.25, tolerance=0.025, aiconfigurator_name="w4a16_mxfp4")


def quantize_mxfp4(values: Tensor, *, clip: bool = True) -> tuple[Tensor, Tensor]:
    """[..., N] to uint8 codes [..., N / 2] and scales [..., N / 32], by the OCP MX specification, section 6.3.

    A block that holds NaN or an infinity gets the NaN scale. The specification's scale clips a block's
    largest values by up to a quarter; without `clip` it is the smallest that clips none, as AITER's is.
    """
    if values.shape[-1] % MX_BLOCK_SIZE:
        raise ValueError(f"MXFP4 needs a width that is a multiple of {MX_BLOCK_SIZE}, not {values.shape[-1]}")
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK_SIZE))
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
    factors = scale.view(torch.float8_e8m0fnu).to(dtype)
    return decode_e2m1(codes, dtype).view(*scale.shape, MX_BLOCK_SIZE).mul_(factors.unsqueeze(-1)).flatten(-2)


def decode_e2m1(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """All the bytes' values, flat."""
    return _value_pairs(codes.device, dtype).index_select(0, codes.flatten().int()).view(dtype)


@cache
def _value_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each byte's two values as one wide element, which makes the look-up a flat gather."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    pairs = torch.tensor([(low, high) for high in values for low in values], dtype=dtype, device=device)
    return pairs.view({2: torch.int32, 4: torch.int64, 8: torch.complex128}[dtype.itemsize]).flatten()
