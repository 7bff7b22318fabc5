"""Finding each layer's experts in a checkpoint, and reading one rank's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rtp_llm_mori import ExpertWeights
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES
from rtp_llm_mori.formats.mxfp4 import quantize_mxfp4
from rtp_llm_mori.hosts.transformers.checkpoint import Matrix, Stored, some

_PARTS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "gate_up_proj": "gate_up"}
_PARTS |= {"down_proj": "down", "w2": "down"}
_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_PARTS)})\.(weight|bias)")
_STACK = re.compile(r"(.+)\.(gate_up|down)_proj(_bias)?")


@dataclass
class StoredExperts:
    """One layer's tensors, by part (gate, up, gate_up, down or a bias) and by expert, which is None for a stack."""

    path: str
    module: Any  # the host's, on the meta device
    tensors: dict[tuple[str, int | None], Stored] = field(default_factory=dict)
    conversions: dict[str, set[str]] = field(default_factory=dict)  # what the host would do to each stack

    def check_complete(self) -> None:
        """Every rank checks every expert, so that the verdict does not depend on the number of ranks."""
        count, unused = len(self.module.down_proj), dict(self.tensors)
        for part in self._parts():
            keys = [(part, None)] if (part, None) in unused else [(part, expert) for expert in range(count)]
            if missing := [str(expert) for _, expert in keys if (part, expert) not in unused]:
                raise ValueError(f"the checkpoint has no {part} tensor for {self.path}, experts {some(missing)}")
            first, *others = (unused.pop(key) for key in keys)
            if (part, None) in self.tensors and first.shape[:1] != (count,):
                raise ValueError(f"{first.name} has shape {list(first.shape)}; the config says {count} experts")
            if odd := [other.name for other in others if (other.dtype, other.shape) != (first.dtype, first.shape)]:
                raise ValueError(f"{some(odd)} must be {first.dtype} {list(first.shape)}, like {first.name}")
        if unused:
            raise ValueError(f"the model has no use for {some([stored.name for stored in unused.values()])}")

    def read(
        self, experts: Sequence[int], dtype: torch.dtype, device: torch.device, to_mxfp4: bool = False
    ) -> ExpertWeights:
        """One expert at a time, straight into its place."""
        stacks: dict[str, Tensor] = {}
        for row, expert in enumerate(experts or [0]):  # a rank with no experts still needs the format
            parts = self._read_expert(expert)
            for name in ("gate_up", "down"):
                if to_mxfp4 and f"{name}_scale" not in parts:
                    parts[name], parts[f"{name}_scale"] = quantize_mxfp4(parts[name].to(device).contiguous())
            for name, part in parts.items():
                if name not in stacks:
                    is_plain = part.itemsize > 1 and not name.endswith("scale")
                    kind = dtype if is_plain else part.dtype
                    stacks[name] = torch.empty(len(experts), *part.shape, dtype=kind, device=device)
                stacks[name][row : row + 1] = part
        return ExpertWeights(**stacks)

    def _parts(self) -> list[str]:
        is_split = any(part in ("gate", "up") for part, _ in self.tensors)
        weights = ["gate", "up", "down"] if is_split else ["gate_up", "down"]
        return weights + [f"{part}_bias" for part in weights if self.module.has_bias]

    def _read_expert(self, expert: int) -> dict[str, Tensor]:
        parts = {}
        for part in self._parts():
            values, scale = self._read_part(part, expert)
            parts[part] = values
            if scale is not None:
                parts[f"{part}_scale"] = scale
        for suffix in ("", "_scale", "_bias"):
            gate, up = parts.pop(f"gate{suffix}", None), parts.pop(f"up{suffix}", None)
            if gate is not None and up is not None and (gate.dtype, gate.shape) == (up.dtype, up.shape):
                parts[f"gate_up{suffix}"] = torch.cat([gate, up])
            elif gate is not None or up is not None:
                raise ValueError(f"the gate and up tensors of {self.path} differ in shape or format; they must match")
        return parts

    def _read_part(self, part: str, expert: int) -> Matrix:
        conversions = self.conversions.get(part, set())
        if stored := self.tensors.get((part, None)):
            # The host transposes only what does not fit as it is.
            flips = "Transpose" in conversions and stored.shape != getattr(self.module, f"{part}_proj").shape
            matrix = stored.read_matrix(expert, len(stored.shape) == 3 and flips != self.module.is_transposed)
        else:
            stored = self.tensors[part, expert]
            matrix = stored.read_matrix()
        if not part.startswith("gate_up"):
            return matrix
        interleaved = "Interleave" in conversions or not self.module.is_concatenated
        values, scale = matrix
        in_blocks = values.dtype in FP8_DTYPES and scale is not None and len(scale) != len(values)
        if in_blocks and (interleaved or len(values) // 2 % FP8_BLOCK_SIZE):
            raise ValueError(f"the FP8 blocks of {stored.name} mix gate and up rows; use a checkpoint that parts them")
        return Matrix(_gate_first(values), None if scale is None else _gate_first(scale)) if interleaved else matrix


def _gate_first(rows: Tensor) -> Tensor:
    return torch.cat([rows[::2], rows[1::2]])


def claim_experts(model: Any, modules: dict[str, Any], tensors: dict[str, Stored]) -> list[StoredExperts]:
    """Move the experts' entries out of `tensors`. The host's own renaming rules say which they are."""
    layers = {path: StoredExperts(path, module) for path, module in modules.items()}
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    operations = {
        pattern: {type(operation).__name__ for operation in converter.operations}
        for converter in converters
        for pattern in converter.source_patterns
    }
    for name in list(tensors):
        key: tuple[str, int | None]
        target, pattern = rename_source_key(name, renamings, converters)
        conversions = operations.get(pattern or "", set())
        if (found := _ONE_EXPERT.fullmatch(rename_source_key(name, renamings, [])[0])) and found[1] in layers:
            key = (_PARTS[found[3]] + ("_bias" if found[4] == "bias" else ""), int(found[2]))
            unknown = conversions - {"MergeModulelist", "Concatenate"}
        elif (found := _STACK.fullmatch(target)) and found[1] in layers:
            key = (found[2] + (found[3] or ""), None)
            unknown = conversions - {"Transpose", "Interleave"}
            layers[found[1]].conversions[key[0]] = conversions
        else:
            continue
        if unknown:
            raise ValueError(f"{name} needs Transformers' conversion {some(unknown)}, which is not supported")
        if twin := layers[found[1]].tensors.get(key):
            raise ValueError(f"{name} and {twin.name} are the same weight; save the model again")
        layers[found[1]].tensors[key] = tensors.pop(name)
    for layer in layers.values():
        layer.check_complete()
    return list(layers.values())
