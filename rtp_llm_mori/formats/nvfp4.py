"""NVFP4: MXFP4's codes, times an E4M3 scale for 16 values, times a float32 scale for the whole projection."""

from typing import cast

import torch
from torch import Tensor

from rtp_llm_mori.formats.base import Format, Matrix, MatrixShape, require_finite
from rtp_llm_mori.formats.mxfp4 import decode_e2m1

NV_BLOCK_SIZE = 16


class Nvfp4(Format):
    packed_as = torch.uint8

    def matches(self, gate_up: Matrix, down: Matrix) -> bool:
        in_e4m3 = gate_up.scale is not None and gate_up.scale.dtype == torch.float8_e4m3fn
        return gate_up.values.dtype == torch.uint8 and (in_e4m3 or gate_up.global_scale is not None)

    def shapes(self, shape: MatrixShape) -> dict[str, tuple[int, ...]]:
        projections, rows, columns = shape
        if columns % NV_BLOCK_SIZE:
            raise ValueError(f"NVFP4 needs sizes that are multiples of {NV_BLOCK_SIZE}, not {columns}")
        return {
            "values": (projections * rows, columns // 2),
            "scale": (projections * rows, columns // NV_BLOCK_SIZE),
            "global_scale": (projections,),
        }

    def broadcast(self, matrix: Matrix, shape: MatrixShape) -> Matrix:
        scale = cast(Tensor, matrix.global_scale)
        if scale.dim() and scale.shape[1:] in ((), (1,)):
            return matrix._replace(global_scale=scale.reshape(len(scale), 1).expand(-1, shape.projections))
        return matrix

    def validate(self, name: str, matrix: Matrix) -> Matrix:
        scale = cast(Tensor, matrix.scale)
        if scale.dtype != torch.float8_e4m3fn:
            raise ValueError(f"{name}_scale is {scale.dtype}; NVFP4 scales are float8_e4m3fn")
        if any(expert.isnan().any() for expert in scale):
            raise ValueError(f"{name}_scale holds NaN; the checkpoint is damaged")
        global_scale = require_finite(f"{name}_global_scale", cast(Tensor, matrix.global_scale))
        return matrix._replace(global_scale=global_scale.float())

    def dequantize(self, matrix: Matrix, projections: int, dtype: torch.dtype) -> Tensor:
        scale = cast(Tensor, matrix.scale).float().view(projections, -1) * cast(Tensor, matrix.global_scale)[:, None]
        blocks = decode_e2m1(matrix.values, torch.float32).view(projections, -1, NV_BLOCK_SIZE)
        return blocks.mul_(scale.unsqueeze(-1)).view(len(matrix.values), -1).to(dtype)

    def random(self, shape: MatrixShape, generator: torch.Generator) -> Matrix:
        codes, scale, global_scale = (torch.zeros(it, device=generator.device) for it in self.shapes(shape).values())
        return Matrix(
            codes.byte().random_(256, generator=generator),
            scale.uniform_(64, 448, generator=generator).to(torch.float8_e4m3fn),
            global_scale=global_scale.uniform_(0.5, 1.5, generator=generator).div_(800 * shape.columns**0.5),
        )


NVFP4 = Nvfp4("nvfp4", bits=4.5, tolerance=0.025)
