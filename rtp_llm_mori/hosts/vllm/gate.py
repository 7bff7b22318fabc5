"""Our `TopK` in place of vLLM's routing, wherever running both shows that they agree."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs

from rtp_llm_mori import TopK

_FROM_LOGITS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
# With any of these the choice also depends on the tokens, which random logits would not show.
_FROM_TOKENS = ("custom_routing_function", "_hash_indices_table", "bias_vl")


def replace_gates(model: torch.nn.Module) -> None:
    for runner in model.modules():
        layer = getattr(runner, "routed_experts", None)
        if hasattr(layer, "rtp_llm_mori") and _is_replaceable(router := getattr(runner, "router", None)):
            _replace(router, layer)


def _is_replaceable(router: Any) -> bool:
    """A router that empties the slots of a graph's padding spares the experts more work than ours would."""
    spares_padding = getattr(router, "masks_padding", False) and envs.VLLM_MOE_SKIP_PADDING
    reads_tokens = any(getattr(router, name, None) is not None for name in _FROM_TOKENS)
    return type(router).__name__ in _FROM_LOGITS and not spares_padding and not reads_tokens


def _replace(router: Any, layer: Any) -> None:
    case, stock = layer.rtp_llm_mori.moe.case, router._compute_routing

    def gate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, ids = stock(logits.new_zeros(len(logits), case.config.hidden_size), logits, torch.int32)
        return logits, weights, ids

    topk = TopK.recognize(
        gate, case.config.expert_num, layer.moe_config.router_logits_dtype, case.hardware.device,
        bias=getattr(router, "e_score_correction_bias", None),
        groups=layer.num_expert_group, kept_groups=layer.topk_group, scale=layer.routed_scaling_factor,
    )  # fmt: skip
    if topk is not None:
        router._compute_routing = lambda hidden_states, router_logits, *_, **__: topk(router_logits)
