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
from rtp_llm_mori.formats import Format, Matrix
from rtp_llm_mori.formats.base import map_parts
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES
from rtp_llm_mori.formats.int4 import SYMMETRIC_ZERO, Int4
from rtp_llm_mori.formats.mxfp4 import quantize_mxfp4
from rtp_llm_mori.hosts.transformers.checkpoint import Stored, some

_PARTS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "gate_up_proj": "gate_up"}
_PARTS |= {"down_proj": "down", "w2": "down"}
_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_PARTS)})\.(weight|bias)")
_STACK = re.compile(r"(.+)\.(gate_up|up|down)_proj(_bias)?")
_BY_MODALITY = "ErnieFuseAndSplitTextVisionExperts"  # it numbers its vision experts after its text experts


@dataclass
class StoredExperts:
    """One layer's tensors, by part (gate, up, gate_up, down or a bias) and by expert, which is None for a stack."""

    path: str
    module: Any  # the host's, on the meta device
    format: Format | None = None  # as the config has it
    options: dict[str, Any] = field(default_factory=dict)  # for `FusedMoeFactory.create`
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
            if odd := next((other for other in others if other.kind != first.kind), None):
                raise ValueError(f"{odd.name} must be like {first.name} ({first.kind}), and is {odd.kind}")
        if unused:
            raise ValueError(f"the model has no use for {some([stored.name for stored in unused.values()])}")

    def read(
        self, experts: Sequence[int], dtype: torch.dtype, device: torch.device, to_mxfp4: bool = False
    ) -> ExpertWeights:
        """One expert at a time, straight into its place."""
        stacks: dict[str, Tensor] = {}
        for row, expert in enumerate(experts or [0]):  # a rank with no experts still needs the format
            for name, matrix in self._read_expert(expert).items():
                if to_mxfp4 and matrix.scale is None and not name.endswith("bias"):
                    matrix = Matrix(*quantize_mxfp4(matrix.values.to(device).contiguous()))
                for role, part in matrix._asdict().items():
                    if part is None:
                        continue
                    if (key := f"{name}_{role}".removesuffix("_values")) not in stacks:
                        kind = dtype if matrix.scale is None and part.itemsize > 1 else part.dtype
                        stacks[key] = torch.empty(len(experts), *part.shape, dtype=kind, device=device)
                    stacks[key][row : row + 1] = part
        return ExpertWeights(**stacks)

    def _parts(self) -> list[str]:
        is_split = any(part in ("gate", "up") for part, _ in self.tensors)
        first = ["up"] if not self.module.has_gate else ["gate", "up"] if is_split else ["gate_up"]
        return [f"{part}{suffix}" for suffix in ("", "_bias")[: 1 + self.module.has_bias] for part in (*first, "down")]

    def _read_expert(self, expert: int) -> dict[str, Matrix]:
        """By `ExpertWeights`' names."""
        parts = {part: self._without_idle_zeros(self._read_part(part, expert)) for part in self._parts()}
        for suffix in ("", "_bias"):
            if halves := [parts.pop(name) for name in (f"gate{suffix}", f"up{suffix}") if name in parts]:
                kinds = {tuple(it if it is None else (it.dtype, it.shape) for it in half) for half in halves}
                if len(kinds) > 1:
                    raise ValueError(f"the gate and up tensors of {self.path} differ in shape or format")
                joined: Any = (None if it[0] is None else torch.cat(it) for it in zip(*halves, strict=True))
                parts[f"gate_up{suffix}"] = Matrix(*joined)
        return parts

    def _without_idle_zeros(self, matrix: Matrix) -> Matrix:
        """GPTQ and Quark store zero points even where all are the middle code."""
        if matrix.zero is None or not isinstance(self.format, Int4) or self.format.has_zeros:
            return matrix
        if (matrix.zero != SYMMETRIC_ZERO).any():
            raise ValueError(f"the config says that {self.path} is symmetric, and its zero points are not; mend it")
        return matrix._replace(zero=None)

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
        values, scale, *_ = matrix
        in_blocks = values.dtype in FP8_DTYPES and scale is not None and len(scale) != len(values)
        if in_blocks and (interleaved or len(values) // 2 % FP8_BLOCK_SIZE):
            raise ValueError(f"the FP8 blocks of {stored.name} mix gate and up rows; use a checkpoint that parts them")
        return map_parts(lambda rows: torch.cat([rows[::2], rows[1::2]]), matrix) if interleaved else matrix


def claim_experts(model: Any, layers: dict[str, StoredExperts], tensors: dict[str, Stored]) -> None:
    """Move the experts' entries from `tensors` to their layers. The host's own renaming rules say which they are."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    operations = {
        pattern: {type(operation).__name__ for operation in converter.operations}
        for converter in converters
        for pattern in converter.source_patterns
    }

    def layer_at(path: str) -> StoredExperts | None:
        prefix = f"{model.base_model_prefix}."  # which the host adds or drops as it needs
        return layers.get(path) or layers.get(prefix + path) or layers.get(path.removeprefix(prefix))

    for name in list(tensors):
        expert: int | None
        target, pattern = rename_source_key(name, renamings, converters)
        conversions = operations.get(pattern or "", set())
        if found := _ONE_EXPERT.fullmatch(rename_source_key(name, renamings, [])[0]):
            layer, expert = layer_at(found[1]), int(found[2])
            if _BY_MODALITY in conversions and (layer := layer_at(target.rpartition(".")[0])):
                is_visual, expert = divmod(expert, len(layer.module.down_proj))
                layer = layer_at(layer.path.replace("text_moe", "vision_moe")) if is_visual else layer
            part = _PARTS[found[3]] + ("_bias" if found[4] == "bias" else "")
            unknown = conversions - {"MergeModulelist", "Concatenate", _BY_MODALITY}
        elif found := _STACK.fullmatch(target):
            layer, expert, part = layer_at(found[1]), None, found[2] + (found[3] or "")
            unknown = conversions - {"Transpose", "Interleave", "Inkling2LoopDequantizeExperts"}  # idle if unquantised
            if unknown == {"Concatenate"} and (half := re.search(r"\.(gate|up)_proj\.weight$", name)):
                part, unknown = half[1], set()
        if not found or not layer:
            continue
        if unknown:
            raise ValueError(f"{name} needs Transformers' conversion {some(unknown)}, which is not supported")
        if twin := layer.tensors.get((part, expert)):
            raise ValueError(f"{name} and {twin.name} are the same weight; save the model again")
        layer.tensors[part, expert] = tensors.pop(name)
        if expert is None:
            layer.conversions[part] = conversions
    for layer in layers.values():
        layer.check_complete()
