"""What a model may ask of an executor beyond a plain layer. An executor must decline each, or get it right."""

from dataclasses import replace
from typing import Any

import torch

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.spec.layer_spec import LayerSpec

PLAIN = "plain"
# The values are far from the usual ones, so that ignoring them shows above FP8's rounding.
_OPTIONS: dict[str, dict[str, Any]] = {
    "clamp": {"swiglu_limit": 1.0},
    "gpt_oss clamp": {"activation": "gpt_oss", "swiglu_limit": 1.0},
    "gpt_oss alpha": {"activation": "gpt_oss", "swiglu_alpha": 0.3},
    "silu_then_clamp": {"activation": "silu_then_clamp", "swiglu_limit": 1.0},
    "situ caps": {"activation": "situ", "situ_beta": 2.0, "situ_linear_beta": 3.0},
    "relu2 clamp": {"activation": "relu2", "swiglu_limit": 1.0},
}


def features(case: LayerSpec) -> dict[str, LayerSpec]:
    """Each alone, since an executor may decline any other, and then gpt-oss's together."""

    def having(**fields: Any) -> LayerSpec:
        return replace(case, config=case.config.replace(**fields))

    found = {PLAIN: case}
    found |= {kind: having(activation=kind) for kind in _other_choices(case, "activation")}
    found |= {name: having(**fields) for name, fields in _OPTIONS.items()}
    found |= {"biases": replace(case, has_bias=True)}
    found |= {"gpt_oss biases": replace(having(activation="gpt_oss"), has_bias=True)}
    if case.format.quantized:
        for name in _other_choices(case, "activation_dtype"):
            if (dtype := getattr(torch, name)) != case.dtype:
                found[f"{name} tokens"] = replace(having(activation_dtype=name), dtype=dtype)
    if (fp4 := having(fp4_activations=True)).activation_quantization != case.activation_quantization:
        found["fp4 activations"] = fp4
    if (fp8 := having(fp8_activations=True)).activation_quantization != case.activation_quantization:
        found |= {"fp8 activations": fp8, "fp8 activations clamp": having(fp8_activations=True, swiglu_limit=1.0)}
    if case.config.wire_format == "auto":
        found |= {f"wire {name}": having(wire_format=name) for name in _other_choices(case, "wire_format")}
    return found


def _other_choices(case: LayerSpec, name: str) -> list[str]:
    (option,) = (option for option in MoeConfig.options() if option.name == name)
    return [choice for choice in option.choices if choice not in ("auto", getattr(case.config, name))]
