"""Unquantised weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rtp_llm_mori.formats.base import Format, Matrix, MatrixShape, random_normal


@dataclass(frozen=True)
class Dense(Format):
    dtype: torch.dtype
    quantized = False

    def matches(self, gate_up: Matrix, down: Matrix) -> bool:
        return gate_up.values.dtype == self.dtype

    def shapes(self, shape: MatrixShape) -> dict[str, tuple[int, ...]]:
        return {"values": (shape.projections * shape.rows, shape.columns)}

    def dequantize(self, matrix: Matrix, projections: int, dtype: torch.dtype) -> Tensor:
        return matrix.values.to(dtype)

    def is_exact_in(self, dtype: torch.dtype) -> bool:
        return dtype in (self.dtype, torch.float32)

    def random(self, shape: MatrixShape, generator: torch.Generator) -> Matrix:
        return Matrix(random_normal(shape, generator).div_(shape.columns**0.5).to(self.dtype))


BF16 = Dense("bf16", bits=16, tolerance=0.025, dtype=torch.bfloat16, aiconfigurator_name="bfloat16")
FP16 = Dense("fp16", bits=16, tolerance=4e-3, dtype=torch.float16)
FP32 = Dense("fp32", bits=32, tolerance=1e-4, dtype=torch.float32)
DENSE_FORMATS = {format.dtype: format for format in (BF16, FP16, FP32)}
