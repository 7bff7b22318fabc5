"""The experts function for a model that stock Transformers has loaded.

Executors repack their weights. To keep one copy, a module hands its parameters over at its first call;
whatever would need them afterwards raises.
"""

from itertools import product
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rtp_llm_mori import ALONE, FusedMoeFactory, MoeConfig
from rtp_llm_mori.hosts.transformers.checkpoint import Stored
from rtp_llm_mori.hosts.transformers.experts import StoredExperts
from rtp_llm_mori.hosts.transformers.model_config import model_fields

EXPERTS_IMPLEMENTATION = "rtp_llm_mori"

# The host passes a module and never its model, so a model's layers find their factory by their config.
_factories: WeakValueDictionary[tuple[object, ...], FusedMoeFactory] = WeakValueDictionary()


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not hasattr(module, "moe"):
        _take_over(module, hidden_states.dtype)
    return module.moe(hidden_states, top_k_weights, top_k_index)


@torch.compiler.disable
@torch.inference_mode(False)
def _take_over(module: Any, dtype: torch.dtype) -> None:
    _check_owns_weights(module)
    name, device = type(module).__name__, module.down_proj.device
    config = MoeConfig.from_env(**model_fields({name: module}), activation_dtype=str(dtype).removeprefix("torch."))
    key = (id(module.config), device, repr(config))
    factory = _factories[key] = _factories.get(key) or FusedMoeFactory(config, ALONE)

    stored = StoredExperts(name, module)
    for part, suffix in product(
        ("gate_up" if module.has_gate else "up", "down"), ("", "_bias") if module.has_bias else ("",)
    ):
        stored.tensors[part + suffix, None] = _as_stored(module, f"{part}_proj{suffix}")
    module.moe = factory.create(stored.read(factory.local_experts, dtype, device))
    module.moe.warmup()
    module.moe_factory = factory

    for parameter in dict(module.named_parameters(recurse=False)):
        delattr(module, parameter)
    module.register_state_dict_pre_hook(_refuse)
    module.register_load_state_dict_pre_hook(_refuse)
    module.register_forward_pre_hook(_refuse_other_implementations)


def _check_owns_weights(module: Any) -> None:
    parameters = list(module.parameters())
    is_split = getattr(module, "_is_expert_parallel", False) or getattr(module.config, "distributed_config", None)
    if is_split or any(isinstance(parameter, DTensor) for parameter in parameters):
        problem = "Transformers has split this model over ranks; load it with rtp_llm_mori.from_pretrained instead"
    elif getattr(getattr(module, "_hf_hook", None), "offload", False) or any(part.is_meta for part in parameters):
        problem = "its weights are offloaded; keep them on the device that runs them"
    elif module.training:
        problem = "it is for inference only; call model.eval()"
    else:
        return
    raise ValueError(f"experts_implementation={EXPERTS_IMPLEMENTATION!r} cannot run {type(module).__name__}: {problem}")


def _as_stored(module: Any, name: str) -> Stored:
    tensor, scale = getattr(module, name).detach(), f"{name}_scale_inv"
    companions = {"scale": _as_stored(module, scale)} if hasattr(module, scale) else {}
    return Stored(name, str(tensor.dtype), tuple(tensor.shape), tensor.__getitem__, companions)


def _refuse_other_implementations(module: Any, args: Any) -> None:
    if module.config._experts_implementation != EXPERTS_IMPLEMENTATION:
        _refuse(module)


def _refuse(module: Any, *args: Any) -> NoReturn:
    raise RuntimeError(
        f"{type(module).__name__} gave its weights to experts_implementation={EXPERTS_IMPLEMENTATION!r} at its first "
        "call; save them, replace them or change the implementation before that, or load the model again"
    )
