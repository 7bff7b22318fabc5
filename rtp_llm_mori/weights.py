"""One layer's local experts, as checkpoints store them."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from rtp_llm_mori.formats import FORMATS_BY_NAME, INT4, INT4_FORMATS, Format, Matrix, format_of
from rtp_llm_mori.formats.base import expert_shapes, require_finite
from rtp_llm_mori.formats.mxfp4 import quantize_mxfp4


@dataclass(frozen=True, eq=False, init=False)
class ExpertWeights:
    """L experts of width I over tokens of width H. The format follows from dtypes and shapes; see `formats/`.

    Where `format` is given they must agree with it, and its 4-bit codes may come in integers of any width.
    """

    gate_up: Tensor  # [L, 2I, H], gate rows first; [L, I, H] for an activation without a gate
    down: Tensor  # [L, H, I]
    gate_up_scale: Tensor | None
    down_scale: Tensor | None
    gate_up_bias: Tensor | None  # [L, 2I]
    down_bias: Tensor | None  # [L, H]
    gate_up_zero: Tensor | None
    down_zero: Tensor | None
    gate_up_global_scale: Tensor | None
    down_global_scale: Tensor | None

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        gate_up_zero: Tensor | None = None,
        down_zero: Tensor | None = None,
        gate_up_global_scale: Tensor | None = None,
        down_global_scale: Tensor | None = None,
        format: Any = None,  # a `Format` or its name
    ) -> None:
        given = locals()
        vars(self).update({field.name: given[field.name] for field in fields(self)})
        if format is not None:
            self._read_as(format)

    def _read_as(self, asked: object) -> None:
        if not (format := FORMATS_BY_NAME.get(str(asked).lower())):
            raise ValueError(f"format is {asked!r}; choose one of {', '.join(FORMATS_BY_NAME)}")
        for name in ("gate_up", "down"):
            codes = getattr(self, name)
            if format.packed_as and (not codes.is_floating_point() or codes.dtype == torch.float4_e2m1fn_x2):
                vars(self)[name] = codes.contiguous().view(format.packed_as)
        if self.format not in (INT4_FORMATS.values() if format == INT4 else [format]):
            raise ValueError(f"format is {format}, but the weights' dtypes and shapes are those of {self.format}")

    def tensors(self) -> dict[str, Tensor]:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def has_bias(self) -> bool:
        return self.gate_up_bias is not None or self.down_bias is not None

    @property
    def format(self) -> Format:
        return format_of(self.matrix("gate_up"), self.matrix("down"))

    def matrix(self, name: str) -> Matrix:
        """`name` is "gate_up" or "down"."""
        return Matrix(*(getattr(self, field_name(name, part)) for part in Matrix._fields))

    def to_mxfp4(self) -> "ExpertWeights":
        """Quantise floating-point weights, one expert at a time to bound the memory."""
        if self.format.quantized:
            raise ValueError(f"only unquantised weights can be made MXFP4, and these are {self.format.name}")
        parts = {}
        for name in ("gate_up", "down"):
            experts = map(quantize_mxfp4, getattr(self, name).split(1))
            parts[name], parts[f"{name}_scale"] = map(torch.cat, zip(*experts, strict=True))
        return replace(self, **parts)

    def checked(self, experts: int, hidden: int, intermediate: int, gated: bool = True) -> "ExpertWeights":
        """These weights as executors take them: contiguous, with 3-D scales, float32 for FP8."""
        parts = self.tensors()
        for name, part in parts.items():
            if not isinstance(part, Tensor):
                raise ValueError(f"{name} is a {type(part).__name__}; pass a torch.Tensor")
            if part.device != self.gate_up.device or part.is_meta:
                raise ValueError(f"{name} is on {part.device}; put all weights on the device that runs them")
        format, matrices = self.format, expert_shapes(hidden, intermediate, gated)
        if self.down.dtype != self.gate_up.dtype:
            raise ValueError(f"down is {self.down.dtype} and gate_up is {self.gate_up.dtype}; they must match")
        shapes = {
            field_name(name, part): size
            for name, shape in matrices.items()
            for part, size in format.shapes(shape).items()
        }
        if missing := [name for name in shapes if name not in parts]:
            raise ValueError(f"{format} weights need {' and '.join(missing)}")
        shapes |= {f"{name}_bias": (shape.projections * shape.rows,) for name, shape in matrices.items()}
        if extra := [name for name in parts if name not in shapes]:
            raise ValueError(f"{format} weights take no {extra[0]}; pass the quantised values or drop it")
        for name, shape in matrices.items():
            parts |= named_parts(name, format.broadcast(self.matrix(name), shape))
        for name, part in parts.items():
            if part.shape != (wanted := (experts, *shapes[name])):
                raise ValueError(
                    f"{name} has shape {list(part.shape)}; this rank's {experts} {format} experts with "
                    f"hidden_size {hidden} and intermediate_size {intermediate} need {list(wanted)}"
                )
            parts[name] = part.detach().contiguous()
        for name in matrices:
            parts |= named_parts(name, format.validate(name, ExpertWeights(**parts).matrix(name)))
            if (bias := f"{name}_bias") in parts:
                require_finite(bias, parts[bias])
        return ExpertWeights(**parts)


def field_name(matrix: str, part: str) -> str:
    """Where `ExpertWeights` keeps a field of `Matrix`."""
    return matrix if part == "values" else f"{matrix}_{part}"


def named_parts(name: str, matrix: Matrix) -> dict[str, Tensor]:
    return {field_name(name, part): tensor for part, tensor in matrix._asdict().items() if tensor is not None}
