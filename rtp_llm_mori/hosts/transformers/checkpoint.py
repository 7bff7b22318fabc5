"""The tensors in safetensors files, each with its scale, read on demand."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE

# Calibrated scales of activations and of the KV cache. The former are computed for each token here,
# and the latter stays unquantised, so both are at least as precise as the checkpoint expects.
_CALIBRATION = re.compile(r"[._](input|output|activation|kv|k|v|q|prob)_scale$")
_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


class Matrix(NamedTuple):
    """[rows, columns], with a scale as `ExpertWeights` takes it for one expert."""

    values: Tensor
    scale: Tensor | None = None


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[int | None], Tensor]  # one expert of a stack, or else the whole tensor
    scale: "Stored | None" = None

    @property
    def is_quantized(self) -> bool:
        return self.dtype.startswith(("F8", "F4")) or (self.dtype in ("U8", "I8") and len(self.shape) > 1)

    def read_matrix(self, expert: int | None = None, transposed: bool = False) -> Matrix:
        values = self.read(expert)
        if self.scale is None:
            return Matrix(values.mT if transposed else values)
        scale = self.scale.read(expert)
        if values.dtype in FP8_DTYPES and scale.is_floating_point() and values.dim() == 2:
            values, scale = (part.t() if transposed else part for part in (values, scale.float()))
            rows, columns = values.shape
            blocks = (ceil(rows / FP8_BLOCK_SIZE), ceil(columns / FP8_BLOCK_SIZE))
            if scale.shape in ((), (1,), (rows,), (rows, 1)):
                return Matrix(values, scale.reshape(-1, 1).expand(rows, 1))
            if scale.shape in (blocks, (1, 1)):
                return Matrix(values, scale.expand(blocks))
        elif values.dtype in _FP4_PAIRS and scale.dtype in _E8M0 and scale.dim() == 2:
            values = values.view(torch.uint8).flatten(1)
            if values.shape == (len(scale), scale.shape[1] * MX_BLOCK_SIZE // 2):
                return Matrix(values, scale.view(torch.uint8))
        raise ValueError(
            f"{self.name} is {self.dtype} {list(self.shape)} with {self.scale.dtype} scales {list(self.scale.shape)}; "
            f"that is neither MXFP4 nor FP8 (E4M3) scaled by tensor, row or {FP8_BLOCK_SIZE} x {FP8_BLOCK_SIZE} block"
        )


def list_tensors(paths: Iterable[Path], quantized: bool) -> dict[str, Stored]:
    """Reads headers only. A quantised tensor is listed under the name it would have unquantised."""
    tensors: dict[str, Stored] = {}
    for path in paths:
        try:
            file = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or is not a safetensors file ({error}); download it again") from None
        for name in file.offset_keys():
            if name in tensors:
                raise ValueError(f"{name} is in {path.name} and in another shard; save the model again")
            header = file.get_slice(name)
            tensors[name] = Stored(
                name, header.get_dtype(), tuple(header.get_shape()), partial(_read, path, file, name)
            )
    if not quantized:
        return tensors
    for name in list(tensors):
        if name in tensors and tensors[name].is_quantized:
            plain = name.removesuffix("_blocks")
            scales = (f"{plain}_scale_inv", f"{plain}_scale", f"{plain}_scales", f"{plain.removesuffix('weight')}scale")
            if scale := next((scale for scale in scales if scale in tensors), None):
                tensors[plain] = replace(tensors.pop(name), scale=tensors.pop(scale))
    return {name: stored for name, stored in tensors.items() if not _CALIBRATION.search(name)}


def _read(path: Path, file: Any, name: str, expert: int | None) -> Tensor:
    """Mapped pages count as memory, so no map outlives its tensor."""
    if expert is None:
        return file.get_tensor(name)
    with safe_open(path, "pt") as mapped:  # without a map, slicing reads the whole stack
        return mapped.get_slice(name)[expert]


def check_scaled(tensors: Iterable[Stored]) -> None:
    if bare := [stored.name for stored in tensors if stored.is_quantized and stored.scale is None]:
        raise ValueError(
            f"quantised tensors lack their scales, or the config lacks its quantization_config: {some(bare)}"
        )


def some(names: Collection[str]) -> str:
    """For messages: a checkpoint can have a hundred thousand tensors."""
    shown = sorted(names)[:4]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
