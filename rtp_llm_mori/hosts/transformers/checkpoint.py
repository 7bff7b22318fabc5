"""The tensors in safetensors files, each with its scales, read on demand."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from rtp_llm_mori.formats import Matrix
from rtp_llm_mori.hosts.transformers.quant_config import QuantConfig
from rtp_llm_mori.hosts.transformers.stored_matrix import to_matrix

# Calibrated scales of activations and of the KV cache. The former are computed for each token here, or not
# needed, and the latter stays unquantised, so both are at least as precise as the checkpoint expects.
_CALIBRATION = re.compile(r"[._](input|output|activation|kv|k|v|q|prob)_((global_)?scale(_ub|_2)?|zero_point)$")
# What goes with a quantised `{weight}`, which is `{module}.weight` or a stack of experts.
_COMPANIONS = {
    "scale": "{weight}_scale_inv {weight}_scale {weight}_scales {weight}_weight_scale {module}.scale {module}.scales",
    "zero": "{weight}_zero_point {module}.qzeros",
    "global_scale": "{weight}_scale_2 {weight}_weight_scale_2",
    "global_divisor": "{weight}_global_scale",
    "groups": "{weight}_g_idx {module}.g_idx",
    "shape": "{weight}_shape",
}


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[int | None], Tensor]  # one expert of a stack, or else the whole tensor
    companions: Mapping[str, "Stored"] = field(default_factory=dict)  # by role, such as "scale"
    quant_config: QuantConfig = field(default_factory=QuantConfig)

    @property
    def is_quantized(self) -> bool:
        is_packed = self.name.endswith(("qweight", "weight_packed")) or (
            self.dtype in ("U8", "I8", "I32") and len(self.shape) > 1 and (self.dtype != "I32" or "weight" in self.name)
        )
        return self.dtype.startswith(("F8", "F4")) or is_packed

    @property
    def kind(self) -> str:
        """What all of a layer's experts must share."""
        return f"{self.dtype} {list(self.shape)}" + "".join(
            f", {role} {part.dtype} {list(part.shape)}" for role, part in self.companions.items()
        )

    def read_matrix(self, expert: int | None = None, transposed: bool = False) -> Matrix:
        values = self.read(expert)
        if not self.companions:
            return Matrix(values.mT if transposed else values)
        # A stack's experts may share one scale.
        parts = {
            role: part.read(expert if part.shape[:1] == self.shape[:1] else None)
            for role, part in self.companions.items()
            if role != "shape"
        }
        try:
            return to_matrix(values, transposed, self.quant_config, **parts)
        except ValueError as error:
            scale = self.companions["scale"]
            raise ValueError(
                f"{self.name} is {self.dtype} {list(self.shape)} with {scale.dtype} scales {list(scale.shape)}; {error}"
            ) from None


def list_tensors(paths: Iterable[Path], quant_config: QuantConfig) -> dict[str, Stored]:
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
            header, read = file.get_slice(name), partial(_read, path, file, name)
            tensors[name] = Stored(name, header.get_dtype(), tuple(header.get_shape()), read, {}, quant_config)
    return _with_companions(tensors) if quant_config.rules else tensors


def _with_companions(tensors: dict[str, Stored]) -> dict[str, Stored]:
    for name in list(tensors):
        if name not in tensors or not tensors[name].is_quantized:
            continue
        weight = re.sub(r"\.qweight$", ".weight", name).removesuffix("_blocks").removesuffix("_packed")
        found = {
            role: companion
            for role, spellings in _COMPANIONS.items()
            for companion in spellings.format(weight=weight, module=weight.removesuffix(".weight")).split()
            if companion in tensors
        }
        if "scale" in found:
            if weight != name and weight in tensors:
                raise ValueError(f"{name} and {weight} are the same weight; save the model again")
            tensors[weight] = replace(tensors.pop(name), companions={k: tensors.pop(v) for k, v in found.items()})
    return {name: stored for name, stored in tensors.items() if not _CALIBRATION.search(name)}


def _read(path: Path, file: Any, name: str, expert: int | None) -> Tensor:
    """Mapped pages count as memory, so no map outlives its tensor."""
    if expert is None:
        return file.get_tensor(name)
    with safe_open(path, "pt") as mapped:  # without a map, slicing reads the whole stack
        return mapped.get_slice(name)[expert]


def check_scaled(tensors: Iterable[Stored]) -> None:
    if bare := [stored.name for stored in tensors if stored.is_quantized and not stored.companions]:
        raise ValueError(
            f"quantised tensors lack their scales, or the config lacks its quantization_config: {some(bare)}"
        )


def some(names: Collection[str]) -> str:
    """For messages: a checkpoint can have a hundred thousand tensors."""
    shown = sorted(names)[:4]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
