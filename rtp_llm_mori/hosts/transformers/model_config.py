"""Reading a layer's shape and activation off the host's own experts module."""

import math
from typing import Any

import torch
from torch import nn

from rtp_llm_mori import Activation, MoeConfig

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
_SUFFIXES = ("", "_bias", "_scale_inv", "_activation_scale")
_PARAMETERS = {f"{part}_proj{suffix}" for part in ("gate_up", "down") for suffix in _SUFFIXES}


def experts_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that `use_experts_implementation` has marked, by path."""
    return {path: module for path, module in model.named_modules() if hasattr(module, "is_concatenated")}


def model_fields(modules: dict[str, Any]) -> dict[str, Any]:
    """The `MoeConfig` fields that describe all of a model's layers."""
    (first, fields), *others = ((path, _layer_fields(it) | _top_k(it.config)) for path, it in modules.items())
    for path, theirs in others:
        if differing := [
            f"{name} {theirs.get(name)}" for name in fields | theirs if theirs.get(name) != fields.get(name)
        ]:
            raise ValueError(f"{path} has {', '.join(differing)}, unlike {first}; a model's experts must all be alike")
    return fields


def _layer_fields(module: Any) -> dict[str, Any]:
    kind = type(module).__name__
    if not module.has_gate:
        raise ValueError(f"{kind} has no gate projection; only gated experts are supported")
    if extra := sorted(module.state_dict().keys() - _PARAMETERS):
        raise ValueError(f"{kind} also has {', '.join(extra)}; only two matrices and their biases are supported")
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{kind} normalises each expert's output, which is not supported")
    outputs = 2 if module.is_transposed else 1
    experts, hidden, inner = (
        len(module.down_proj),
        module.down_proj.size(outputs),
        module.gate_up_proj.size(outputs) // 2,
    )
    return {"expert_num": experts, "hidden_size": hidden, "intermediate_size": inner, **_gate_fields(module)}


def _top_k(config: Any) -> dict[str, Any]:
    for name in _TOP_K_NAMES:
        value = getattr(config, name, None)
        if len(values := set(value) if isinstance(value, list) else {value}) == 1 and value:
            return {"moe_k": values.pop()}
    raise ValueError(
        f"{type(config).__name__} gives no single number of experts for each token, such as {_TOP_K_NAMES[0]}"
    )


def _gate_fields(module: Any) -> dict[str, Any]:
    """Families name and place their constants freely, so the activation is identified by what it computes."""

    def theirs(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return module._apply_gate(torch.stack([gate, up], 0 if module.is_concatenated else 1).view(1, -1))[0]

    # With `gate` held at 1, the output is linear in `up` as far as the limit.
    small, huge = 2.0**-4, 2.0**30
    ups = torch.tensor([0, small, huge], dtype=torch.float64, device="cpu")
    at_zero, at_small, at_huge = theirs(torch.ones_like(ups), ups)
    limit = float(f"{small * (at_huge - at_zero) / (at_small - at_zero):.5g}")
    limit = limit if 0 < limit < huge / 2 else math.inf
    alpha = float(f"{at_zero.logit():.5g}") if 0.5 < at_zero < 1 else MoeConfig().swiglu_alpha

    sizes = torch.logspace(-2, 4, 60, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).T
    expected = theirs(gate, up)
    for kind in next(option for option in MoeConfig.options() if option.name == "activation").choices:
        fields = {"activation": kind, "swiglu_limit": 0.0 if limit == math.inf else limit, "swiglu_alpha": alpha}
        if not Activation.of(MoeConfig(**fields)).gated:
            continue
        ours = Activation.of(MoeConfig(**fields))(torch.cat([gate, up], -1))
        if ((ours - expected).abs() <= 1e-5 * (expected.abs() + up.abs().clamp(max=limit))).all():
            return fields
    function = type(module.act_fn).__name__ if hasattr(module, "act_fn") else "its own function"
    raise ValueError(
        f"the activation of {type(module).__name__}, which uses {function}, is not supported; "
        "SiLU, GELU, ReLU and gpt-oss's are, each with or without a clamp on its inputs"
    )
