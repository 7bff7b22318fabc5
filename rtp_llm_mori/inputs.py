"""Checking what a caller passes to a layer."""

from typing import Any

import torch
from torch import Tensor

from rtp_llm_mori.case import Case
from rtp_llm_mori.rows import ID_DTYPES


class InputCheck:
    """Runs on every call, so it holds what it compares with and reads nothing back from a GPU."""

    def __init__(self, case: Case) -> None:
        config = case.config
        self._device, self._expert_num = case.hardware.device, config.expert_num
        self._wanted = (
            ("hidden_states", config.hidden_size, (case.dtype,)),
            ("topk_weights", config.moe_k, (torch.float32, torch.bfloat16, torch.float16)),
            ("topk_ids", config.moe_k, ID_DTYPES),
        )

    def refusal(self, hidden_states: Any, topk_weights: Any, topk_ids: Any) -> ValueError | None:
        """Returned and not raised, because the other ranks must be told or kept moving first."""
        for (name, width, dtypes), given in zip(self._wanted, (hidden_states, topk_weights, topk_ids), strict=True):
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
        if topk_ids.is_cpu and topk_ids.numel() and (largest := int(topk_ids.max())) >= self._expert_num:
            return ValueError(
                f"topk_ids holds {largest}; ids must be below expert_num ({self._expert_num}), "
                "or negative for an empty slot"
            )
        return None
