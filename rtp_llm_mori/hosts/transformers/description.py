"""A model's experts as its small files describe them, for loading and for the tools alike."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from rtp_llm_mori.formats import DENSE_FORMATS, MXFP4, Format
from rtp_llm_mori.hosts.transformers.hub import CONFIG, ModelFiles, config_sections
from rtp_llm_mori.hosts.transformers.meta_model import build_meta_model, saved_dtype
from rtp_llm_mori.hosts.transformers.model_config import experts_modules, fields_by_name, model_fields
from rtp_llm_mori.hosts.transformers.quant_config import QuantConfig, usual_scheme
from rtp_llm_mori.hosts.transformers.quant_rules import PLAIN, Scheme

_USUAL_MODULES = ("mlp.experts", "block_sparse_moe.experts", "ffn.experts", "mixer.experts", "moe")


def experts_schemes(model: Any, quant_config: QuantConfig) -> dict[str, Scheme]:
    """By the path of each experts module. Raises if any layer of the model is in a format that cannot be loaded."""
    rules = get_model_conversion_mapping(model)
    as_saved, schemes = _reverse_renaming(rules), {}
    numbered = any(re.search(r"experts.*\bw2\b", pattern) for rule in rules for pattern in rule.source_patterns)
    for path, module in experts_modules(model).items():
        saved = (as_saved(f"{path}.{name}") for name in ("0.down_proj.weight", "down_proj"))
        paths = {path, *(re.sub(r"(\.0)?\.(down_proj|w2|output_linear)(\.weight)?$", "", name) for name in saved)}
        schemes[path] = quant_config.experts_scheme(paths, module.has_gate, numbered)
    if any(rule.scheme.refusal for rule in quant_config.rules):
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear) and "layers." in path:
                quant_config.check_dense({path, as_saved(f"{path}.weight").removesuffix(".weight")})
    return schemes


def _reverse_renaming(rules: list[Any]) -> Callable[[str], str]:
    renamings: list[Any] = [rule.reverse_transform() for rule in rules[::-1] if isinstance(rule, WeightRenaming)]
    return lambda name: rename_source_key(name, renamings, [])[0]


def activation_fields(scheme: Scheme) -> dict[str, bool]:
    """The `MoeConfig` fields that say what the checkpoint lets an executor do to activations."""
    allowed = scheme.activations if scheme.weights == MXFP4 else None
    return {"fp4_activations": allowed == "mxfp4", "fp8_activations": allowed == "fp8"}


@dataclass(frozen=True)
class Experts:
    """A model's usual layer."""

    fields: dict[str, Any]  # of `MoeConfig`
    format: Format
    has_bias: bool

    @classmethod
    def of(cls, name: str, format: Format | None = None) -> "Experts":
        """It takes a model that cannot be loaded too, and with `format` given one in any format."""
        files = ModelFiles(name)
        settings = files.read_json(CONFIG)
        model, fields, has_bias = _shape(files, settings)
        dtype, scheme = saved_dtype(settings), PLAIN
        with suppress(*([ValueError] if format else [])):
            quant_config = QuantConfig.read(files)
            scheme = usual_scheme(
                experts_schemes(model, quant_config).values() if model else _schemes_by_name(settings, quant_config)
            )
        format = format or scheme.weights or DENSE_FORMATS[dtype]
        if format.quantized:
            fields["activation_dtype"] = str(dtype).removeprefix("torch.")
        return cls(fields | activation_fields(scheme if format == scheme.weights else PLAIN), format, has_bias)


def _shape(files: ModelFiles, settings: dict[str, Any]) -> tuple[Any, dict[str, Any], bool]:
    """The meta model if there is one, its fields and whether it has biases."""
    try:
        model = build_meta_model(files, torch.bfloat16)
        if modules := experts_modules(model):
            return model, model_fields(modules), any(module.has_bias for module in modules.values())
        reason = f"{files.name} has no standard experts module"
    except ValueError as error:
        reason = str(error)
    if not (fields := fields_by_name(config_sections(settings))):
        raise ValueError(f"{reason}; give the layer's shape by flags instead")
    return None, fields, False


def _schemes_by_name(settings: dict[str, Any], quant_config: QuantConfig) -> list[Scheme]:
    text = config_sections(settings)[-1]
    count = text.get("num_hidden_layers") or 1
    layers = range(min(text.get("first_k_dense_replace") or 0, count - 1), count)
    return [quant_config.experts_scheme([f"layers.{layer}.{name}" for name in _USUAL_MODULES]) for layer in layers]
