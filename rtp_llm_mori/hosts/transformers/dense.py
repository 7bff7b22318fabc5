"""Loading everything but the routed experts, through the host's own loader."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from rtp_llm_mori.formats import Matrix, format_of
from rtp_llm_mori.formats.base import map_parts
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES
from rtp_llm_mori.formats.mxfp8 import dequantize_mxfp8
from rtp_llm_mori.hosts.transformers.checkpoint import Stored, some

_LLAMA4_TOWER = ("vision_model.", "multi_modal_projector.")


@dataclass
class _Unread:
    """The host indexes it, as it would a safetensors slice, when it wants the values."""

    stored: Stored
    dtype: torch.dtype
    device: torch.device

    def __getitem__(self, index: Any) -> Tensor:
        matrix = self.stored.read_matrix()
        if matrix.scale is None:
            return matrix.values[index]
        expanded = _expand(map_parts(lambda part: part.to(self.device), matrix), self.dtype)
        if not all(extreme.isfinite() for extreme in expanded.aminmax()):
            raise ValueError(f"{self.stored.name} or its scale holds NaN or an infinity; the checkpoint is damaged")
        return expanded[index]


def _expand(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """A strip of rows at a time, so that the float32 scratch stays small."""
    rows, stacked = len(matrix.values), map_parts(lambda part: part[None], matrix)
    is_mxfp8 = matrix.values.dtype in FP8_DTYPES and cast(Tensor, matrix.scale).dtype == torch.uint8
    format, expanded = None if is_mxfp8 else format_of(stacked, stacked), torch.empty(0)

    def strip_of(part: Tensor, start: int) -> Tensor:
        if part.dim() == 1:  # a global scale
            return part
        return part[start : start + FP8_BLOCK_SIZE] if len(part) == rows else part[start // FP8_BLOCK_SIZE][None]

    for start in range(0, rows, FP8_BLOCK_SIZE):
        codes = map_parts(partial(strip_of, start=start), matrix)
        strip = format.dequantize(codes, 1, torch.float32) if format else dequantize_mxfp8(*codes[:2])  # type: ignore[arg-type]
        expanded = expanded if start else strip.new_empty(rows, strip.shape[1], dtype=dtype)
        expanded[start : start + FP8_BLOCK_SIZE] = strip
    return expanded


def load_dense(model: Any, experts: Iterable[nn.Module], tensors: dict[str, Stored], device: torch.device) -> None:
    """Fill a meta model, all but its `experts`. Quantised layers are multiplied by their scales."""
    for module in experts:
        # As plain attributes they are hidden from the loader, and still there for a family's initialiser.
        for name, parameter in list(module.named_parameters()):
            delattr(module, name)
            setattr(module, name, parameter.detach())
    dtype = model.config.dtype
    unread = {name: _Unread(stored, dtype, device) for name, stored in tensors.items()}
    # These are the two stages of the host's `from_pretrained`, which cannot be given a ready model.
    rules: list[Any] = get_model_conversion_mapping(model)
    how = LoadStateDictConfig(
        device_map={"": device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=rules,
    )
    outcome, _ = model._load_pretrained_model(model, unread, None, how)
    if outcome.mismatched_keys:
        name, stored, wanted = min(outcome.mismatched_keys)
        raise ValueError(f"{name} has shape {list(stored)} in the checkpoint, and its config says {list(wanted)}")
    if outcome.conversion_errors:
        raise ValueError(f"the checkpoint's tensors for {some(outcome.conversion_errors)} do not fit together")
    outcome = model._finalize_model_loading(model, how, outcome)
    if outcome.unexpected_keys:
        raise ValueError(f"the model has no use for {some(outcome.unexpected_keys)}; check its config.json")
    if outcome.missing_keys:
        raise ValueError(f"the checkpoint lacks {some(outcome.missing_keys)}")


def without_unused(model: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Drop what published checkpoints hold on purpose and the model does not run."""
    modules = {word for path, _ in model.named_modules() for word in path.split(".")}
    biased = {name.removesuffix("bias")[:-1].rpartition(".")[2] for name in model.state_dict() if name.endswith("bias")}

    def is_unused(name: str, stored: Stored) -> bool:
        module, _, kind = name.rpartition(".")
        if kind == "bias" and (weight := tensors.get(f"{module}.weight")) and weight.name.endswith("qweight"):
            # AutoGPTQ gives every layer a bias.
            return module.rpartition(".")[2] not in biased and not stored.read(None).any()
        is_llama4_tower = name.startswith(_LLAMA4_TOWER) and model.config.model_type == "llama4_text"
        is_rotary = name.endswith("rotary_emb.inv_freq") and "rotary_emb" in modules  # computed from the config
        return is_llama4_tower or is_rotary or _predicts_further_tokens(name, model.config.get_text_config())

    return {name: stored for name, stored in tensors.items() if not is_unused(name, stored)}


def _predicts_further_tokens(name: str, config: Any) -> bool:
    """Multi-token prediction, for speculative decoding, is stored under `mtp` or as layers past the last."""
    if re.match(r"(model\.)?mtp(_layers)?\.", name):
        return True
    layer = re.match(r"(?:model\.|language_model\.)+layers\.(\d+)\.", name)
    extra = getattr(config, "num_nextn_predict_layers", 0) or 0
    return bool(layer and extra and 0 <= int(layer[1]) - config.num_hidden_layers < extra)
