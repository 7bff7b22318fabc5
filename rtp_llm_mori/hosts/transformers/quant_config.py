"""What a checkpoint's `quantization_config` asks for."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from rtp_llm_mori.formats import FP8_BLOCK, FP8_CHANNEL, MXFP4, Format
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, Fp8
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE

_BLOCK = [FP8_BLOCK_SIZE, FP8_BLOCK_SIZE]
_ROUTED_EXPERTS = re.compile(r"(?<!shared_)experts")
_USUAL_EXPERT = "model.layers.0.mlp.experts.0.down_proj"


@dataclass(frozen=True)
class QuantConfig:
    """Each tensor's own dtype gives its format, so lists of excluded layers need not be read."""

    experts: Format | None = None  # None if unquantised
    activations: Format | None = None  # of the experts

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.experts, Fp8)

    @property
    def fp4_activations(self) -> bool:
        return self.experts == self.activations == MXFP4

    @classmethod
    def of(cls, section: Any) -> "QuantConfig":
        if not section:
            return cls()
        method = _word(section, "quant_method") if isinstance(section, dict) else section
        if method == "mxfp4":
            return cls(MXFP4)
        if method == "fp8":
            return _fp8(section)
        if method == "quark":
            return _quark(section)
        raise ValueError(f"the checkpoint's quant_method is {method!r}; use one in fp8, mxfp4 or quark, or unquantised")


def _word(section: dict[str, Any], key: str, default: str | None = None) -> str:
    return str(section.get(key) or default).lower()


def _require(section: dict[str, Any], key: str, *known: str) -> None:
    """The first known value is the default."""
    if _word(section, key, known[0]) not in known:
        raise ValueError(f"the checkpoint's {key} is {section[key]!r}; only {' or '.join(known)} can be loaded")


def _fp8(section: dict[str, Any]) -> QuantConfig:
    _require(section, "fmt", "e4m3")
    _require(section, "activation_scheme", "dynamic", "static")
    _require(section, "weight_block_size", str(_BLOCK))
    format = FP8_BLOCK if section.get("weight_block_size") else FP8_CHANNEL
    return QuantConfig(format, format)


def _quark(section: dict[str, Any]) -> QuantConfig:
    _require(section.get("export") or {}, "weight_format", "real_quantized")
    algorithms = section.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if online := [key for key in ("online_r1_rotation", "r3", "r4") if algorithm.get(key)]:
            raise ValueError(
                f"the checkpoint rotates activations as it runs ({', '.join(online)}); use one that does not"
            )
    if not (everywhere := section.get("global_quant_config")):
        raise ValueError("the checkpoint's Quark section has no global_quant_config; export it again with Quark")
    by_name = {name: _quark_layer(layer) for name, layer in (section.get("layer_quant_config") or {}).items()}
    by_type = {name: _quark_layer(layer) for name, layer in (section.get("layer_type_quant_config") or {}).items()}
    usual = by_type.get("Linear", _quark_layer(everywhere))
    for pattern, quant_config in by_name.items():
        if _ROUTED_EXPERTS.search(pattern) or fnmatch(_USUAL_EXPERT, pattern):
            return quant_config
    return usual


def _quark_layer(layer: dict[str, Any]) -> QuantConfig:
    return QuantConfig(_quark_format(layer.get("weight")), _quark_format(layer.get("input_tensors")))


def _quark_format(spec: Any) -> Format | None:
    if not spec:
        return None
    if isinstance(spec, list):
        stages = " then ".join(_word(stage, "dtype") for stage in spec)
        raise ValueError(f"the checkpoint is quantised in stages ({stages}); use one in MXFP4 or FP8")
    _require(spec, "dtype", "fp8_e4m3", "fp4")
    if _word(spec, "dtype") == "fp4":
        _require(spec, "group_size", str(MX_BLOCK_SIZE))
        _require(spec, "scale_format", "e8m0")
        return MXFP4
    if not spec.get("is_dynamic"):
        _require(spec, "qscheme", "per_tensor", "per_channel", "per_block")
        _require(spec, "block_size", str(_BLOCK))
    return FP8_BLOCK if _word(spec, "qscheme") == "per_block" else FP8_CHANNEL
