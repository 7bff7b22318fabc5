"""Running a model's gates as `TopK`, wherever running them shows that it does the same."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rtp_llm_mori import TopK

Routes = tuple[Tensor, Tensor, Tensor]  # logits, weights and ids, as the host's gates return them


@torch.no_grad()
def fuse_gate(block: Any, config: Any) -> None:
    """`block` holds a gate beside its `experts`. The gate keeps its weights, and its `topk` shows that it was fused."""
    gate = getattr(block, "gate", None) or getattr(block, "router", None)
    if gate is None or not isinstance(weight := getattr(gate, "weight", None), Tensor):
        return
    dtype, width = block.experts.moe.case.dtype, weight.shape[-1]
    tokens = torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)
    if (logits_of := _linear_like(gate, tokens[0])) is None:
        return
    topk = TopK.recognize(
        gate, width, dtype, weight.device,
        bias=getattr(gate, "e_score_correction_bias", None), scale=getattr(config, "routed_scaling_factor", None),
        groups=getattr(config, "n_group", None), kept_groups=getattr(config, "topk_group", None),
    )  # fmt: skip
    if topk is None:
        return

    def forward(hidden_states: Tensor) -> Routes:
        logits = logits_of(hidden_states.reshape(-1, hidden_states.shape[-1]))
        weights, ids = topk(logits)
        return logits, weights, ids

    gate.forward = forward
    if _hands_routes_on(block, gate, tokens):  # which also compiles the kernel
        vars(gate)["topk"] = topk  # not as a child, since its bias is the gate's own
    else:
        del gate.forward


def _linear_like(gate: Any, tokens: Tensor) -> Callable[[Tensor], Tensor] | None:
    """A product that gives the very bits of the gate's logits. Some families multiply in float32."""

    def in_dtype(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        def logits_of(x: Tensor) -> Tensor:
            bias = getattr(gate, "bias", None)
            bias = bias.to(dtype) if isinstance(bias, Tensor) else None
            return F.linear(x.to(dtype), gate.weight.to(dtype), bias).to(theirs.dtype)

        return logits_of

    if len(inspect.signature(gate.forward).parameters) == 1:
        with suppress(ValueError, RuntimeError):  # it returns other things, or its weight is not a linear layer's
            theirs, _, _ = gate(tokens)
            return next((it for it in map(in_dtype, (tokens.dtype, torch.float32)) if it(tokens).equal(theirs)), None)
    return None


class _Spy(nn.Module):
    """Stands in for the experts, whose calls are collective."""

    routes: tuple[Tensor, ...] = ()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.routes = (top_k_weights, top_k_index)
        return torch.zeros_like(hidden_states)


def _hands_routes_on(block: Any, gate: nn.Module, tokens: Tensor) -> bool:
    """Whether the block gives its experts the gate's weights and ids untouched. `TopK`'s have other dtypes."""
    experts, spy, chosen = block.experts, _Spy(), []
    block.experts = spy
    try:
        # A block that needs other arguments, or int64 ids, keeps its own gate.
        with gate.register_forward_hook(lambda _, __, out: chosen.extend(out[1:])), suppress(TypeError, RuntimeError):
            block(tokens)
            return len(chosen) == 2 and list(map(id, chosen)) == list(map(id, spy.routes))
        return False
    finally:
        block.experts = experts
