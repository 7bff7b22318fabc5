"""What every weight format describes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class MatrixShape(NamedTuple):
    """One of an expert's two matrices. It stacks `projections`, such as gate and up, and no scale spans two."""

    projections: int
    rows: int  # of each projection
    columns: int


class Matrix(NamedTuple):
    """As checkpoints store it: of one expert, or with a leading axis for several."""

    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None  # INT4's zero points
    global_scale: Tensor | None = None  # NVFP4's, one for each projection


def map_parts(function: Callable[[Tensor], Tensor], matrix: Matrix) -> Matrix:
    return Matrix(function(matrix.values), *(None if part is None else function(part) for part in matrix[1:]))


def expert_shapes(hidden: int, intermediate: int, gated: bool = True) -> dict[str, MatrixShape]:
    return {
        "gate_up": MatrixShape(2 if gated else 1, intermediate, hidden),
        "down": MatrixShape(1, hidden, intermediate),
    }


@dataclass(frozen=True)
class Format(ABC):
    """How a layer's expert weights are stored."""

    name: str
    bits: float  # a weight takes, without scales that are negligible
    tolerance: float  # of a row's relative error, where activations are not quantised
    aiconfigurator_name: str | None = field(default=None, kw_only=True)  # in that planner's tables, if it has one
    quantized: ClassVar[bool] = True
    packed_as: ClassVar[torch.dtype | None] = None  # the integers that hold its codes, if several share one

    @property
    def packed(self) -> bool:
        return self.packed_as is not None

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def matches(self, gate_up: Matrix, down: Matrix) -> bool:
        """Whether dtypes and shapes say that several experts' matrices are in this format."""

    @abstractmethod
    def shapes(self, shape: MatrixShape) -> dict[str, tuple[int, ...]]:
        """Of one expert's tensors, by their field in `Matrix`. Raises ValueError for sizes that it cannot hold."""

    def broadcast(self, matrix: Matrix, shape: MatrixShape) -> Matrix:
        """Several experts' matrix, with any scales that came in a shorter form spelled out as `shapes` has them."""
        return matrix

    def validate(self, name: str, matrix: Matrix) -> Matrix:
        """Several experts' matrix as executors take it. Raises ValueError if it is damaged."""
        return matrix

    @abstractmethod
    def dequantize(self, matrix: Matrix, projections: int, dtype: torch.dtype) -> Tensor:
        """One expert's matrix in `dtype`."""

    def is_exact_in(self, dtype: torch.dtype) -> bool:
        """Whether `dequantize` to this dtype is as good as to float32."""
        return dtype == torch.float32

    @abstractmethod
    def random(self, shape: MatrixShape, generator: torch.Generator) -> Matrix:
        """It keeps inputs of about 1 at about 1. Scales differ, so that one read from the wrong place shows."""


def require_finite(name: str, part: Tensor) -> Tensor:
    if not part.is_floating_point():
        raise ValueError(f"{name} is {part.dtype}; it must be floating point")
    if not part.isfinite().all():
        raise ValueError(f"{name} holds NaN or an infinity; the checkpoint is damaged")
    return part


def random_normal(shape: MatrixShape, generator: torch.Generator) -> Tensor:
    return torch.empty(shape.projections * shape.rows, shape.columns, device=generator.device).normal_(
        generator=generator
    )
