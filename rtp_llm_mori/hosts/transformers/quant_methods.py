"""Each exporter's `quantization_config`, as rules."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rtp_llm_mori.formats import FP8_BLOCK, FP8_CHANNEL, INT4_FORMATS, MXFP4, NVFP4, int4_layouts
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.formats.int4_layouts import WHOLE_ROW, Int4Layout, runnable_group_size
from rtp_llm_mori.hosts.transformers.quant_rules import (
    ALL_LAYERS,
    MXFP8,
    PLAIN,
    ROUTED_EXPERTS,
    Names,
    Rule,
    Scheme,
    Section,
    require,
    word,
)

_BLOCK = str([FP8_BLOCK_SIZE, FP8_BLOCK_SIZE])
_REORDERED = "the checkpoint reorders each matrix's inputs ({}); use one made without that, or with static groups"


def _everywhere(scheme: Scheme) -> list[Rule]:
    return [Rule(ALL_LAYERS, scheme)]


def _int4(layout: Int4Layout, group_size: Any, has_zeros: bool) -> Scheme:
    size = int(group_size or WHOLE_ROW)
    return Scheme(INT4_FORMATS[runnable_group_size(size), has_zeros], int4_layout=layout, group_size=size)


def _fp8(section: Section) -> list[Rule]:
    """DeepSeek's. The section describes the other layers where something else names the experts' format."""
    if "e4m3" not in word(section, "fmt", "e4m3"):
        require(section, "fmt", "e4m3")
    require(section, "activation_scheme", "dynamic", "static")
    rules = _modelopt_overrides(section)
    if stored_as := next((key for key in ("expert_dtype", "store_dtype") if section.get(key)), None):
        kind = require(section, stored_as, "fp8", "fp4", "mxfp4")
        rules += [Rule(ROUTED_EXPERTS, Scheme(MXFP4, "fp8"))] if kind != "fp8" else []
    if section.get("weight_block_size") == [1, 32]:
        return rules + _everywhere(replace(MXFP8, refusal=f"{MXFP8.refusal} (its weight_block_size is [1, 32])"))
    require(section, "weight_block_size", _BLOCK)
    return rules + _everywhere(Scheme(FP8_BLOCK if section.get("weight_block_size") else FP8_CHANNEL, "fp8"))


_MODELOPT_ALGORITHMS = {
    "none": PLAIN,
    "nvfp4": Scheme(NVFP4),
    "w4a16_nvfp4": Scheme(NVFP4),
    "fp8": Scheme(FP8_CHANNEL, "fp8"),
    "fp8_per_channel_per_token": Scheme(FP8_CHANNEL, "fp8"),
    "fp8_pb_wo": Scheme(FP8_BLOCK, "fp8"),
    "fp8_block_scales": Scheme(FP8_BLOCK, "fp8"),
    "mxfp4": Scheme(MXFP4, "mxfp4"),
    "w4a8_mxfp4_fp8": Scheme(MXFP4, "fp8"),
    "w4a8_mxfp4_mxfp8": Scheme(MXFP4, "fp8"),
    "mxfp8": MXFP8,
}


def _modelopt(section: Section) -> list[Rule]:
    if word(section, "quant_algo") == "mixed_precision":
        return _modelopt_overrides(section)
    if not section.get("quant_algo") and section.get("config_groups"):
        return _compressed_tensors(section)
    return _modelopt_overrides(section) + _everywhere(Scheme.of(_modelopt_scheme, section))


def _modelopt_overrides(section: Section) -> list[Rule]:
    by_scheme = defaultdict(list)  # it may list every expert of every layer
    for name, entry in (section.get("quantized_layers") or {}).items():
        by_scheme[Scheme.of(_modelopt_scheme, entry)].append(name)
    rules = [Rule(Names(names), scheme) for scheme, names in by_scheme.items()]
    if not rules and (algorithm := section.get("moe_quant_algo")):
        return [Rule(ROUTED_EXPERTS, Scheme.of(_modelopt_scheme, {"quant_algo": algorithm}))]
    return rules


def _modelopt_scheme(entry: Section) -> Scheme:
    scheme = _MODELOPT_ALGORITHMS[require(entry, "quant_algo", *_MODELOPT_ALGORITHMS)]
    if scheme.weights == NVFP4:
        require(entry, "group_size", "16")
    return scheme


def _compressed_tensors(section: Section) -> list[Rule]:
    require(section.get("sparsity_config") or {}, "format", "dense")
    for group in ((section.get("transform_config") or {}).get("config_groups") or {}).values():
        if online := [it["location"] for it in group.get("apply", []) if not it["location"].startswith("weight")]:
            raise ValueError(f"the checkpoint rotates activations as it runs ({online[0]}); use one that does not")
    rules, by_type = [], []
    for name, group in (section.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise ValueError(f"the checkpoint's config_groups names the preset {name} and does not spell it out")
        scheme = Scheme.of(_compressed_scheme, group, group.get("format") or section.get("format"))
        rules.append(Rule(Names(targets := group.get("targets") or ["Linear"]), scheme))
        by_type += _everywhere(scheme) if "Linear" in targets else []
    return rules + by_type or _everywhere(PLAIN)


def _compressed_scheme(group: Section, stored_as: str | None) -> Scheme:
    if not (weights := group.get("weights")):
        return PLAIN
    if stored_as == "dense":
        raise ValueError("the checkpoint's format is 'dense', which only simulates quantisation; save it compressed")
    kind, inputs = (f"{word(it, 'type', 'int')}{it.get('num_bits')}" for it in (weights, _inputs(group)))
    if kind == "int4":
        require({"format": stored_as}, "format", "pack-quantized", "mixed-precision")
        require(weights, "strategy", "group", "channel")
        if word(weights, "actorder") in ("group", "dynamic", "true"):
            raise ValueError(_REORDERED.format(f"actorder is {weights['actorder']!r}"))
        return _int4(int4_layouts.COMPRESSED_TENSORS, weights.get("group_size"), not weights.get("symmetric", True))
    if kind == "float4":
        if require(weights, "group_size", "16", "32") == "16":
            return Scheme(NVFP4)
        return Scheme(MXFP4, {"float4": "mxfp4", "float8": "fp8"}.get(inputs))
    if kind != "float8":
        raise ValueError(f"the checkpoint's weights are {kind}; use one in INT4, NVFP4, MXFP4 or FP8")
    if weights.get("group_size") == 32:
        return MXFP8
    in_blocks = require(weights, "strategy", "tensor", "channel", "block") == "block"
    if weights.get("block_structure") != "128x128":
        require(weights, "block_structure", _BLOCK)
    return Scheme(FP8_BLOCK if in_blocks else FP8_CHANNEL, "fp8" if inputs == "float8" else None)


def _inputs(group: Section) -> Section:
    return group.get("input_activations") or {}


def _awq(section: Section) -> list[Rule]:
    require(section, "w_bit" if "w_bit" in section else "bits", "4")
    require({"version": section.get("version") or section.get("format")}, "version", "gemm", "awqlinearversion.gemm")
    size = section.get("group_size", section.get("q_group_size", 128))
    return _everywhere(_int4(int4_layouts.AWQ, size, section.get("zero_point", True)))


def _gptq(section: Section) -> list[Rule]:
    rules = []
    for pattern, changes in (section.get("dynamic") or {}).items():
        scheme = PLAIN if pattern.startswith("-:") else Scheme.of(_gptq_scheme, section | changes)
        rules.append(Rule(Names("re:" + pattern.removeprefix("-:").removeprefix("+:")), scheme))
    return rules + _everywhere(Scheme.of(_gptq_scheme, section))


def _gptq_scheme(entry: Section) -> Scheme:
    require(entry, "bits", "4")
    require(entry, "pack_dtype", "int32")
    version = require(entry, "checkpoint_format" if entry.get("checkpoint_format") else "format", "gptq", "gptq_v2")
    if entry.get("is_marlin_format"):
        raise ValueError("the checkpoint is in Marlin's layout; use its GPTQ original")
    size = entry.get("group_size", 128)
    if entry.get("desc_act") and not entry.get("static_groups") and size != WHOLE_ROW:
        raise ValueError(_REORDERED.format("desc_act is true"))
    return _int4(int4_layouts.GPTQ if version == "gptq" else int4_layouts.GPTQ_V2, size, not entry.get("sym", True))


def _auto_round(section: Section) -> list[Rule]:
    """It writes GPTQ's tensors or AWQ's."""
    packings = {"auto_round:auto_gptq": int4_layouts.GPTQ, "auto_round:auto_awq": int4_layouts.AWQ}
    layout = packings[require(section, "packing_format", *packings)]

    def scheme(entry: Section) -> Scheme:
        if entry.get("bits", 4) >= 16:
            return PLAIN
        require(entry, "bits", "4")
        require(entry, "data_type", "int")
        return _int4(layout, entry.get("group_size"), not entry.get("sym", True))

    by_scheme = defaultdict(list)
    for name, changes in (section.get("extra_config") or {}).items():
        by_scheme[Scheme.of(scheme, section | changes)].append(f"re:{name}" if ".*" in name else name)
    return [Rule(Names(names), it) for it, names in by_scheme.items()] + _everywhere(Scheme.of(scheme, section))


def _quark(section: Section) -> list[Rule]:
    export = section.get("export") or {}
    require(export, "weight_format", "real_quantized")
    algorithms = section.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if online := [key for key in ("online_r1_rotation", "r3", "r4") if algorithm.get(key)]:
            raise ValueError(
                f"the checkpoint rotates activations as it runs ({', '.join(online)}); use one that does not"
            )
    if not (usual := section.get("global_quant_config")):
        raise ValueError("the checkpoint's Quark section has no global_quant_config; export it again with Quark")
    usual = (section.get("layer_type_quant_config") or {}).get("Linear", usual)
    layers = [*(section.get("layer_quant_config") or {}).items(), ("*", usual)]
    return [Rule(Names(name), Scheme.of(_quark_scheme, layer, export)) for name, layer in layers]


def _quark_scheme(layer: Section, export: Section) -> Scheme:
    weight, inputs = (_quark_stage(layer.get(key)) for key in ("weight", "input_tensors"))
    if not weight:
        return PLAIN
    activations = {"fp8_e4m3": "fp8", "fp4": "mxfp4"}[require(inputs, "dtype", "fp8_e4m3", "fp4")] if inputs else None
    dtype = require(weight, "dtype", "fp8_e4m3", "fp4", "int4", "uint4")
    if dtype == "fp4":
        require(weight, "group_size", "32")
        require(weight, "scale_format", "e8m0")
        return Scheme(MXFP4, activations)
    if dtype == "fp8_e4m3":
        in_blocks = require(weight, "qscheme", "per_tensor", "per_channel", "per_block") == "per_block"
        require(weight, "block_size", _BLOCK)
        return Scheme(FP8_BLOCK if in_blocks else FP8_CHANNEL, activations)
    require(weight, "qscheme", "per_group")
    require(weight, "zero_point_type", "int32")
    evens_first = require(export, "pack_method", "reorder", "order") == "reorder"
    layout = replace(int4_layouts.AWQ, evens_first=evens_first, signed=dtype == "int4")
    return _int4(layout, weight.get("group_size"), dtype == "uint4" or not weight.get("symmetric", True))


def _quark_stage(spec: Any) -> Section:
    stages = spec if isinstance(spec, list) else [spec or {}]
    if len(stages) > 1:
        dtypes = " then ".join(word(stage, "dtype") for stage in stages)
        raise ValueError(f"the checkpoint is quantised in stages ({dtypes}); use one in MXFP4, FP8 or INT4")
    return stages[0]


METHODS: dict[str, Callable[[Section], list[Rule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda section: _everywhere(Scheme(FP8_CHANNEL, "fp8")),
    "mxfp4": lambda section: _everywhere(Scheme(MXFP4)),
    "compressed_tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "auto_round": _auto_round,
    "quark": _quark,
}
