"""Reading a layer's shape and activation off the host's own experts module, or failing that off config.json."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rtp_llm_mori import Activation, MoeConfig

_SUFFIXES = ("", "_bias", "_scale_inv", "_activation_scale")
_PARAMETERS = {f"{part}_proj{suffix}" for part in ("gate_up", "up", "down") for suffix in _SUFFIXES}
_BY_LAYER = ("swiglu_limit", "intermediate_size")
# What configs call each field. The first that is set counts.
_NAMES = {
    "hidden_size": "routed_expert_hidden_size moe_latent_size moe_hidden_size hidden_size d_model",
    "intermediate_size": "moe_intermediate_size expert_ffn_hidden_size intermediate_size ffn_hidden_size",
    "expert_num": "n_routed_experts num_local_experts num_experts moe_num_experts",
    "moe_k": "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts",
}
_ACTIVATION_NAMES = {"swigluoai": "gpt_oss", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu", "swiglu": "silu"}


def experts_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that `use_experts_implementation` has marked, by path."""
    return {path: module for path, module in model.named_modules() if hasattr(module, "is_concatenated")}


def model_fields(modules: dict[str, Any]) -> dict[str, Any]:
    """The `MoeConfig` fields that describe a model's first layer."""
    return layer_fields(modules)[0]


def layer_fields(modules: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The `MoeConfig` fields of the model, and by path those in which a layer differs."""
    layers = {path: _shape_fields(it) | _activation_fields(it) | _top_k(it.config) for path, it in modules.items()}
    if any(fields["activation"] == "silu_then_clamp" for fields in layers.values()):
        for fields in layers.values():
            if (fields["activation"], fields["swiglu_limit"]) == ("silu", 0):
                fields["activation"] = "silu_then_clamp"
    first, common = next(iter(layers.items()))
    own = {path: {k: v for k, v in fields.items() if v != common.get(k)} for path, fields in layers.items()}
    for path, fields in own.items():
        if differing := [f"{name} {value}" for name, value in fields.items() if name not in _BY_LAYER]:
            raise ValueError(f"{path} has {', '.join(differing)}, unlike {first}; a model's experts must all be alike")
    return common, own


def layer_numbers(modules: dict[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
    """Each module's row in a placement, and the `MoeConfig` fields that a placement is checked against."""
    numbers = {path: int(found[1]) for path in modules if (found := re.search(r"\.(\d+)\.", path))}
    if len(set(numbers.values())) < len(modules):  # a layer has several
        numbers = {path: number for number, path in enumerate(modules)}
    first = next(iter(modules.values()))
    layers = max(getattr(first.config, "num_hidden_layers", 0), max(numbers.values()) + 1)
    groups = getattr(first.config, "n_group", None) or 1
    return numbers, {"layer_num": layers, "expert_group_num": 1 if len(first.down_proj) % groups else groups}


def fields_by_name(sections: list[dict[str, Any]]) -> dict[str, Any] | None:
    """For a model that Transformers cannot build. None if config.json does not say enough."""
    settings = {key: value for section in sections for key, value in section.items() if value}
    fields = {field: next(filter(None, map(settings.get, names.split())), None) for field, names in _NAMES.items()}
    if not all(isinstance(size, int) for size in fields.values()):
        return None
    activation = str(settings.get("mlp_hidden_act") or settings.get("hidden_act") or "silu")
    fields["activation"] = _ACTIVATION_NAMES.get(activation, activation)
    for field in ("swiglu_limit", "swiglu_alpha", "situ_beta", "situ_linear_beta"):
        if value := settings.get(field) or settings.get(f"activation_{field}"):
            fields[field] = value
    return fields


def _shape_fields(module: Any) -> dict[str, Any]:
    kind = type(module).__name__
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{kind} normalises each expert's output, which is not supported")
    if extra := sorted(module.state_dict().keys() - _PARAMETERS):
        raise ValueError(f"{kind} also has {', '.join(extra)}; only two matrices and their biases are supported")
    outputs = 2 if module.is_transposed else 1
    inner = module.gate_up_proj.size(outputs) // 2 if module.has_gate else module.up_proj.size(outputs)
    fields = {"expert_num": len(module.down_proj), "hidden_size": module.down_proj.size(outputs)}
    return fields | {"intermediate_size": inner} | getattr(module, "moe_fields", {})


def _top_k(config: Any) -> dict[str, Any]:
    for name in (names := _NAMES["moe_k"].split()):
        value = getattr(config, name, None)
        if len(values := set(value) if isinstance(value, list) else {value}) == 1 and value:
            return {"moe_k": values.pop()}
    raise ValueError(f"{type(config).__name__} gives no single number of experts for each token, such as {names[0]}")


def _activation_fields(module: Any) -> dict[str, Any]:
    """Families name and place their constants freely, so the activation is identified by what it computes."""

    def theirs(gate: Tensor, up: Tensor) -> Tensor:
        if not module.has_gate:
            return module.act_fn(up)
        return module._apply_gate(torch.stack([gate, up], 0 if module.is_concatenated else 1).view(1, -1))[0]

    sizes = torch.logspace(-2, 4, 60, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).T
    expected = theirs(gate, up)
    for fields in _gated_guesses(theirs) if module.has_gate else [{"activation": "relu2", "swiglu_limit": 0.0}]:
        activation = Activation.of(MoeConfig(**fields))
        ours = activation(torch.cat([gate, up], -1) if module.has_gate else up)
        if ((ours - expected).abs() <= 1e-5 * (expected.abs() + up.abs().clamp(max=activation.limit))).all():
            return fields
    function = type(module.act_fn).__name__ if hasattr(module, "act_fn") else "its own function"
    raise ValueError(
        f"the activation of {type(module).__name__}, which uses {function}, is not supported; gated SiLU, GELU and "
        "ReLU are, with or without a clamp, as are gpt-oss's, Kimi-K3's, and squared ReLU without a gate"
    )


def _gated_guesses(function: Callable[[Tensor, Tensor], Tensor]) -> Iterator[dict[str, Any]]:
    """Each kind, with the constants that it would need."""
    small, tiny, huge = 2.0**-4, 2.0**-20, 2.0**30

    def at(gate: float, up: float) -> Tensor:
        return function(*torch.tensor([[gate], [up]], dtype=torch.float64, device="cpu"))[0]

    def bound(value: Tensor) -> float:
        return float(f"{value:.5g}") if 0 < value < huge / 2 else 0.0

    # With `gate` held at 1, the output is linear in `up` as far as the limit.
    at_zero = at(1, 0)
    limit = bound(small * (at(1, huge) - at_zero) / (at(1, small) - at_zero))
    alpha = bound(at_zero.logit()) if 0.5 < at_zero < 1 else MoeConfig().swiglu_alpha
    for kind in ("silu", "gelu", "gelu_tanh", "relu", "gpt_oss", "silu_then_clamp"):
        yield {"activation": kind, "swiglu_limit": limit, "swiglu_alpha": alpha}
    gate_cap = at(huge, tiny) / tiny
    caps = {"situ_beta": bound(gate_cap), "situ_linear_beta": bound(at(huge, huge) / gate_cap)}
    yield {"activation": "situ", "swiglu_limit": 0.0, **caps}
