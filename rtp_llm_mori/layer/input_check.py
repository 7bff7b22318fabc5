"""What a layer accepts."""

from typing import Any

import torch
from torch import Tensor

from rtp_llm_mori.layer.topk import logits_refusal
from rtp_llm_mori.spec.gate_rule import GateRule
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import ID_DTYPES

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class InputCheck:
    """Runs on every call, so it holds what it compares with and reads nothing back from a GPU."""

    def __init__(self, case: LayerSpec, expert_num: int, moe_k: int) -> None:
        self._device, self._expert_num, self._has_shared = case.hardware.device, expert_num, case.config.moe_k > moe_k
        self._moe_k = moe_k
        self._wanted = (
            ("hidden_states", case.config.hidden_size, (case.dtype,)),
            ("topk_weights", moe_k, _FLOATS),
            ("topk_ids", moe_k, ID_DTYPES),
        )

    def refusal(self, hidden_states: Any, topk_weights: Any, topk_ids: Any, shared_weights: Any) -> ValueError | None:
        """Returned and not raised, because the other ranks must be told or kept moving first."""
        hidden, weights, ids = self._wanted
        if refusal := (
            self._of_matrix(hidden_states, hidden_states, *hidden)
            or self._of_matrix(topk_weights, hidden_states, *weights)
            or self._of_matrix(topk_ids, hidden_states, *ids)
        ):
            return refusal
        if topk_ids.is_cpu and topk_ids.numel() and (largest := int(topk_ids.max())) >= self._expert_num:
            return ValueError(
                f"topk_ids holds {largest}; ids must be below expert_num ({self._expert_num}), "
                "or negative for an empty slot"
            )
        return None if shared_weights is None else self._of_shared(shared_weights, hidden_states)

    def logits_refusal(
        self, rule: GateRule, hidden_states: Any, logits: Any, bias: Tensor | None = None, shared_weights: Any = None
    ) -> ValueError | None:
        if (rule.expert_num, rule.moe_k) != (self._expert_num, self._moe_k):
            return ValueError(
                f"topk picks {rule.moe_k} of {rule.expert_num} experts, and this layer takes "
                f"{self._moe_k} of {self._expert_num}; build both from one config"
            )
        return (
            self._of_matrix(hidden_states, hidden_states, *self._wanted[0])
            or self._of_matrix(logits, hidden_states, "logits", rule.expert_num, _FLOATS)
            or logits_refusal(rule, bias, logits)
            or (None if shared_weights is None else self._of_shared(shared_weights, hidden_states))
        )

    def _of_shared(self, given: Any, hidden_states: Tensor) -> ValueError | None:
        if not self._has_shared:
            return ValueError("shared_weights is given, and this layer has no shared expert; pass shared= to create")
        column = given[:, None] if isinstance(given, Tensor) and given.ndim == 1 else given
        return self._of_matrix(column, hidden_states, "shared_weights", 1, _FLOATS)

    def _of_matrix(
        self, given: Any, hidden_states: Tensor, name: str, width: int, dtypes: tuple[torch.dtype, ...]
    ) -> ValueError | None:
        if not isinstance(given, Tensor):
            return ValueError(f"{name} is a {type(given).__name__}; pass a torch.Tensor")
        shape = given.shape
        if len(shape) != 2 or shape[1] != width or shape[0] != hidden_states.shape[0]:
            tokens = "tokens" if given is hidden_states else hidden_states.shape[0]
            return ValueError(f"{name} has shape {list(shape)}; it must be [{tokens}, {width}]")
        if given.dtype not in dtypes:
            return ValueError(f"{name} is {given.dtype}; this layer takes {' or '.join(map(str, dtypes))}")
        if given.device != self._device:
            return ValueError(f"{name} is on {given.device}; move it to {self._device}, where the experts are")
        return None
