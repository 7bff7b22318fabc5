"""Loading everything but the routed experts, through the host's own loader."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from rtp_llm_mori.formats import Matrix, format_of
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.hosts.transformers.checkpoint import Stored, some


@dataclass
class _Unread:
    """The host indexes it, as it would a safetensors slice, when it wants the values."""

    stored: Stored
    dtype: torch.dtype
    device: torch.device

    def __getitem__(self, index: Any) -> Tensor:
        values, scale = self.stored.read_matrix()
        if scale is None:
            return values[index]
        expanded = _expand(values.to(self.device), scale.to(self.device), self.dtype)
        if not all(extreme.isfinite() for extreme in expanded.aminmax()):
            raise ValueError(f"{self.stored.name} or its scale holds NaN or an infinity; the checkpoint is damaged")
        return expanded[index]


def _expand(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A strip of rows at a time, so that the float32 scratch stays small."""
    stacked = Matrix(codes[None], scale[None])
    format = format_of(stacked, stacked)
    expanded = codes.new_empty(len(codes), codes.shape[1] * round(8 * codes.itemsize / format.bits), dtype=dtype)
    scales = scale.split(FP8_BLOCK_SIZE if len(scale) == len(codes) else 1)
    for strip, its_codes, its_scale in zip(
        expanded.split(FP8_BLOCK_SIZE), codes.split(FP8_BLOCK_SIZE), scales, strict=True
    ):
        strip.copy_(format.dequantize(Matrix(its_codes, its_scale), 1, torch.float32))
    return expanded


def load_dense(model: Any, experts: Iterable[nn.Module], tensors: dict[str, Stored], device: torch.device) -> None:
    """Fill a meta model, all but its `experts`. Quantised layers are multiplied by their scales."""
    for module in experts:
        # As plain attributes they are hidden from the loader, and still there for a family's initialiser.
        for name, parameter in list(module.named_parameters()):
            delattr(module, name)
            setattr(module, name, parameter.detach())
    dtype = model.config.dtype
    unread = {
        name: _Unread(stored, dtype, device)
        for name, stored in tensors.items()
        if not _predicts_further_tokens(name, model.config.get_text_config())
    }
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


def _predicts_further_tokens(name: str, config: Any) -> bool:
    """Multi-token prediction, for speculative decoding, is stored under `mtp` or as layers past the last."""
    if re.match(r"(model\.)?mtp(_layers)?\.", name):
        return True
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    extra = getattr(config, "num_nextn_predict_layers", 0) or 0
    return bool(layer and extra and 0 <= int(layer[1]) - config.num_hidden_layers < extra)
