"""One layer's local experts, as checkpoints store them."""

from dataclasses import dataclass, fields, replace
from math import ceil

import torch
from torch import Tensor

from rtp_llm_mori.formats.base import DENSE_FORMATS, FP8_BLOCK, FP8_DTYPES, MX_BLOCK, Format
from rtp_llm_mori.formats.mxfp4 import E8M0_NAN, quantize_mxfp4


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """L experts of width I over tokens of width H. The format follows from dtypes and shapes.

    MXFP4 is uint8, two values a byte with the low nibble first, and one E8M0 byte for 32 values.
    FP8 has one scale for each output row, or for each 128 x 128 block; gate and up are blocked apart.
    """

    gate_up: Tensor  # [L, 2I, H], gate rows first
    down: Tensor  # [L, H, I]
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    gate_up_bias: Tensor | None = None  # [L, 2I]
    down_bias: Tensor | None = None  # [L, H]

    def tensors(self) -> dict[str, Tensor]:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def has_bias(self) -> bool:
        return self.gate_up_bias is not None or self.down_bias is not None

    @property
    def format(self) -> Format:
        dtype = self.gate_up.dtype
        if dtype in DENSE_FORMATS:
            return DENSE_FORMATS[dtype]
        if dtype == torch.uint8:
            return Format.MXFP4
        if dtype not in FP8_DTYPES:
            raise ValueError(f"gate_up is {dtype}; use bfloat16, float16, float32, float8_e4m3, or uint8 for MXFP4")
        # With one row each for gate and up, a block is a row too, and only `down` can tell.
        name = "down" if self.gate_up.shape[1:2] == (2,) else "gate_up"
        scale = getattr(self, f"{name}_scale")
        per_channel = scale is not None and scale.shape[1:2] == getattr(self, name).shape[1:2]
        return Format.FP8_CHANNEL if per_channel else Format.FP8_BLOCK

    def to_mxfp4(self) -> "ExpertWeights":
        """Quantise floating-point weights, one expert at a time to bound the memory."""
        if self.format not in DENSE_FORMATS.values():
            raise ValueError(f"only unquantised weights can be made MXFP4, and these are {self.format.value}")
        parts = {}
        for name in ("gate_up", "down"):
            experts = map(quantize_mxfp4, getattr(self, name).split(1))
            parts[name], parts[f"{name}_scale"] = map(torch.cat, zip(*experts, strict=True))
        return replace(self, **parts)

    def checked(self, experts: int, hidden: int, intermediate: int) -> "ExpertWeights":
        """These weights as executors take them: contiguous, with 3-D scales, float32 for FP8."""
        parts = self.tensors()
        for name, part in parts.items():
            if not isinstance(part, Tensor):
                raise ValueError(f"{name} is a {type(part).__name__}; pass a torch.Tensor")
            if part.device != self.gate_up.device or part.is_meta:
                raise ValueError(f"{name} is on {part.device}; put all weights on the device that runs them")
        format = self.format
        shapes = _shapes(format, experts, hidden, intermediate)
        if missing := [name for name in shapes if name not in parts and not name.endswith("bias")]:
            raise ValueError(f"{format.value} weights need {' and '.join(missing)}")
        for name, part in parts.items():
            if name not in shapes:
                raise ValueError(f"{format.value} weights take no {name}; pass the quantised values or drop it")
            if format is Format.FP8_CHANNEL and name.endswith("scale") and part.dim() == 2:
                part = part.unsqueeze(2)
            if part.shape != shapes[name]:
                raise ValueError(
                    f"{name} has shape {list(part.shape)}; this rank's {experts} {format.value} experts with "
                    f"hidden_size {hidden} and intermediate_size {intermediate} need {list(shapes[name])}"
                )
            parts[name] = self._usable(name, part.detach().contiguous())
        return ExpertWeights(**parts)

    def _usable(self, name: str, part: Tensor) -> Tensor:
        if name in ("gate_up", "down"):
            if part.dtype != self.gate_up.dtype:
                raise ValueError(f"down is {part.dtype} and gate_up is {self.gate_up.dtype}; they must match")
            if part.dtype in FP8_DTYPES and any(expert.isnan().any() for expert in part):
                raise ValueError(f"{name} holds NaN; the checkpoint is damaged or in the other FP8 encoding")
            return part
        if name.endswith("scale") and self.format is Format.MXFP4:
            if part.dtype not in (torch.uint8, torch.float8_e8m0fnu):
                raise ValueError(f"{name} is {part.dtype}; MXFP4 scales are E8M0 bytes, as uint8")
            part = part.view(torch.uint8)
            finite = part != E8M0_NAN
        elif not part.is_floating_point():
            raise ValueError(f"{name} is {part.dtype}; it must be floating point")
        else:
            part = part.float() if name.endswith("scale") else part
            finite = part.isfinite()
        if not finite.all():
            raise ValueError(f"{name} holds NaN or an infinity; the checkpoint is damaged")
        return part


def _shapes(format: Format, experts: int, hidden: int, intermediate: int) -> dict[str, tuple[int, ...]]:
    if format is Format.MXFP4 and (hidden % MX_BLOCK or intermediate % MX_BLOCK):
        raise ValueError(f"MXFP4 needs sizes that are multiples of {MX_BLOCK}, not {hidden} and {intermediate}")
    shapes: dict[str, tuple[int, ...]] = {}
    for name, halves, rows, columns in (("gate_up", 2, intermediate, hidden), ("down", 1, hidden, intermediate)):
        shapes[name] = (experts, halves * rows, columns // 2 if format is Format.MXFP4 else columns)
        shapes[f"{name}_bias"] = (experts, halves * rows)
        if format is Format.MXFP4:
            shapes[f"{name}_scale"] = (experts, halves * rows, columns // MX_BLOCK)
        elif format is Format.FP8_CHANNEL:
            shapes[f"{name}_scale"] = (experts, halves * rows, 1)
        elif format is Format.FP8_BLOCK:
            shapes[f"{name}_scale"] = (experts, halves * ceil(rows / FP8_BLOCK), ceil(columns / FP8_BLOCK))
    return shapes
