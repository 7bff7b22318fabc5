"""FP8 E4M3, in the OCP or the FNUZ encoding, with float32 scales."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats.base import Format, Matrix, MatrixShape, random_normal, require_finite
from rtp_llm_mori.utils.intmath import cdiv

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FP8_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Fp8(Format):
    per_channel: bool  # one scale for each row, and not for each 128 x 128 block

    def matches(self, gate_up: Matrix, down: Matrix) -> bool:
        # With one row for each projection, a block is a row too, and only `down` can tell.
        values, scale, *_ = down if down.values.shape[2:] == (1,) else gate_up
        per_channel = scale is not None and (scale.dim() < 3 or scale.shape[1:2] == values.shape[1:2])
        return gate_up.values.dtype in FP8_DTYPES and per_channel == self.per_channel

    def shapes(self, shape: MatrixShape) -> dict[str, tuple[int, ...]]:
        projections, rows, columns = shape
        blocks = (projections * cdiv(rows, FP8_BLOCK_SIZE), cdiv(columns, FP8_BLOCK_SIZE))
        return {
            "values": (projections * rows, columns),
            "scale": (projections * rows, 1) if self.per_channel else blocks,
        }

    def broadcast(self, matrix: Matrix, shape: MatrixShape) -> Matrix:
        """One scale for a tensor is one for each of its rows."""
        scale, rows = cast(Tensor, matrix.scale), shape.projections * shape.rows
        if self.per_channel and scale.dim() and scale.shape[1:] in ((), (1,), (shape.projections,), (rows,)):
            scale = scale[:, None] if scale.dim() == 1 else scale
            scale = scale.repeat_interleave(rows // scale.shape[1], 1).unsqueeze(2)
        return Matrix(matrix.values, scale)

    def validate(self, name: str, matrix: Matrix) -> Matrix:
        values, scale = matrix.values, cast(Tensor, matrix.scale)
        if any(expert.isnan().any() for expert in values):
            raise ValueError(f"{name} holds NaN; the checkpoint is damaged or in the other FP8 encoding")
        scale = require_finite(f"{name}_scale", scale.float() if scale.is_floating_point() else scale)
        return Matrix(values, scale)

    def dequantize(self, matrix: Matrix, projections: int, dtype: torch.dtype) -> Tensor:
        codes, scale = (cast(Tensor, part).unflatten(0, (projections, -1)) for part in matrix[:2])
        return dequantize_fp8(codes, scale).flatten(0, 1).to(dtype)

    def random(self, shape: MatrixShape, generator: torch.Generator) -> Matrix:
        values = random_normal(shape, generator).mul_(64).clamp_(-448, 448)
        scale = values.new_empty(self.shapes(shape)["scale"]).uniform_(0.5, 1.5, generator=generator)
        return Matrix(values.to(torch.float8_e4m3fn), scale.div_(64 * shape.columns**0.5))


FP8_BLOCK = Fp8("fp8_block", bits=8, tolerance=0.12, per_channel=False, aiconfigurator_name="fp8_block")
FP8_CHANNEL = Fp8("fp8_channel", bits=8, tolerance=0.12, per_channel=True, aiconfigurator_name="fp8")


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
            scale = scale.repeat_interleave(FP8_BLOCK_SIZE, axis).narrow(axis, 0, codes.shape[axis])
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
