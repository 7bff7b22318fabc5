"""INT4: eight codes an int32, the lowest nibble first. A value is (code - zero point) times its group's scale."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats.base import Format, Matrix, MatrixShape, require_finite
from rtp_llm_mori.utils.intmath import cdiv

GROUP_SIZES = (32, 64, 128)
SYMMETRIC_ZERO = 8


@dataclass(frozen=True)
class Int4(Format):
    group_size: int
    has_zeros: bool  # or else every zero point is 8
    packed_as = torch.int32

    def matches(self, gate_up: Matrix, down: Matrix) -> bool:
        if gate_up.values.dtype != torch.int32 or (gate_up.zero is not None) != self.has_zeros:
            return False
        # The wider matrix tells, since a row shorter than a group has one scale whatever the size.
        values, scale, *_ = max(gate_up, down, key=lambda matrix: matrix.values.shape[-1:])
        return scale is None or scale.shape[-1:] == (cdiv(values.shape[-1] * 8, self.group_size),)

    def shapes(self, shape: MatrixShape) -> dict[str, tuple[int, ...]]:
        projections, rows, columns = shape
        if columns % 8:
            raise ValueError(f"INT4 needs sizes that are multiples of 8, not {columns}")
        groups = (projections * rows, cdiv(columns, self.group_size))
        shapes: dict[str, tuple[int, ...]] = {"values": (projections * rows, columns // 8), "scale": groups}
        return shapes | {"zero": groups} if self.has_zeros else shapes

    def validate(self, name: str, matrix: Matrix) -> Matrix:
        scale, zero = cast(Tensor, matrix.scale), matrix.zero
        if scale.itemsize not in (2, 4):
            raise ValueError(f"{name}_scale is {scale.dtype}; INT4 scales are bfloat16, float16 or float32")
        require_finite(f"{name}_scale", scale)
        if zero is not None and (zero.dtype != torch.uint8 or (zero > 15).any()):
            raise ValueError(f"{name}_zero must be uint8, one zero point from 0 to 15 in each byte")
        return matrix

    def dequantize(self, matrix: Matrix, projections: int, dtype: torch.dtype) -> Tensor:
        width = matrix.values.shape[-1] * 8
        codes = unpack_nibbles(F.pad(matrix.values, (0, -width % self.group_size // 8)))
        codes = codes.unflatten(-1, (-1, self.group_size)).float()
        codes -= SYMMETRIC_ZERO if matrix.zero is None else matrix.zero.unsqueeze(-1)
        return codes.mul_(cast(Tensor, matrix.scale).unsqueeze(-1)).flatten(-2)[..., :width].to(dtype).contiguous()

    def random(self, shape: MatrixShape, generator: torch.Generator) -> Matrix:
        shapes, device = self.shapes(shape), generator.device
        codes = torch.randint(-(2**31), 2**31, shapes["values"], generator=generator, device=device).int()
        scale = torch.empty(shapes["scale"], device=device).uniform_(0.5, 1.5, generator=generator)
        zero = torch.randint(5, 11, scale.shape, generator=generator, device=device).byte() if self.has_zeros else None
        return Matrix(codes, scale.div_(5 * shape.columns**0.5).bfloat16(), zero)


def _int4(group_size: int, has_zeros: bool) -> Int4:
    name = "int4" + f"_g{group_size}" * (group_size != GROUP_SIZES[0]) + "_zp" * has_zeros
    bits = 4 + 16 * (1 + has_zeros) / group_size
    return Int4(name, bits, 0.025, group_size, has_zeros, aiconfigurator_name="int4_wo")


INT4_FORMATS = {(size, has_zeros): _int4(size, has_zeros) for has_zeros in (False, True) for size in GROUP_SIZES}
INT4 = INT4_FORMATS[GROUP_SIZES[0], False]


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Integers of any width to a uint8 for each nibble, the lowest first."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    """[..., N] uint8 to [..., N / 8] int32."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
