"""A layer's calls as torch operators, which `torch.compile` does not look into. They have no backward pass."""

from collections import Counter
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rtp_llm_mori.config import SHAPE_FIELDS, MoeConfig
from rtp_llm_mori.spec.gate_rule import GateRule

# An operator's arguments cannot be Python objects, so it finds its layer by key.
_layers: WeakValueDictionary[str, Any] = WeakValueDictionary()
_built: Counter[str] = Counter()


def register(layer: Any, config: MoeConfig, index: int) -> str:
    """The layer's key: the same in every process that builds the same models, since compiled graphs are cached on disk.

    Models of one shape differ by the order they were built in. No key is used twice, so a graph that
    outlives its layer fails and does not run another's.
    """
    name = f"{'x'.join(str(getattr(config, field)) for field in SHAPE_FIELDS)} layer {index}"
    _built[name] += 1
    _layers[key := f"{name} of model {_built[name]}"] = layer
    return key


def wants_gradients(*inputs: Tensor | None) -> bool:
    """Such a call goes through an operator too, so that training fails instead of losing them."""
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in inputs)


@torch.library.custom_op("rtp_llm_mori::fused_moe", mutates_args=())
def fused_moe(
    hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_weights: Tensor | None,
    key: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return _layers[key].forward(*_detached(hidden_states, topk_weights, topk_ids, shared_weights))


@torch.library.custom_op("rtp_llm_mori::gated_moe", mutates_args=())
def gated_moe(
    hidden_states: Tensor, logits: Tensor, bias: Tensor | None, shared_weights: Tensor | None,
    key: str, dtype: torch.dtype, expert_num: int, moe_k: int, scoring: str, renormalize: bool, scale: float,
    groups: int, kept_groups: int, group_best: int,
) -> Tensor:  # fmt: skip
    rule = GateRule(expert_num, moe_k, scoring, renormalize, scale, groups, kept_groups, group_best)
    return _layers[key]._from_logits(rule, *_detached(hidden_states, logits, bias, shared_weights))


@fused_moe.register_fake
@gated_moe.register_fake
def _(hidden_states: Tensor, _a: Any, _b: Any, _c: Any, key: str, dtype: torch.dtype, *rule: Any) -> Tensor:
    return hidden_states.new_empty(hidden_states.shape, dtype=dtype)


def _detached(*inputs: Tensor | None) -> list[Tensor | None]:
    return [None if it is None else it.detach() for it in inputs]
