"""Our layer, dressed as one of RTP-LLM's strategies.

The host calls `prepare`, `execute` and `finalize` once each, and skips `execute` when it has no tokens.
Chunks must finish one by one and an empty rank must still take part, so the whole layer runs in `prepare`.
"""

from collections.abc import Callable
from typing import Any

import torch
from rtp_llm.models_py.distributed.collective_torch import Group, all_reduce
from rtp_llm.models_py.modules.factory.fused_moe.defs.fused_moe import (
    CombineForwardPayload,
    ExpertForwardPayload,
    FusedMoeDataRouter,
    FusedMoeExpertExecutor,
)
from rtp_llm.models_py.modules.factory.fused_moe.defs.priority_attributes import StrategyAttributes
from rtp_llm.models_py.modules.factory.fused_moe.defs.quant_config import FusedMoEQuantConfig
from rtp_llm.models_py.modules.factory.fused_moe.defs.strategy_base import MoeStrategy
from rtp_llm.models_py.modules.factory.fused_moe.defs.type import ExecutorType, RouterType
from torch import Tensor

from rtp_llm_mori import FusedMoe


class WholeLayerRouter(FusedMoeDataRouter):
    layer: FusedMoe

    @property
    def supports_skip_tp_allreduce(self) -> bool:
        """Whether our partial sum can be added to the shared expert's. For float16 tokens it is float32."""
        return self.layer.case.config.partial_sums and self.layer.case.dtype != torch.float16

    @classmethod
    def router_type(cls) -> Any:
        return RouterType.BATCHED_DATA  # both types only reach the log, since the strategy has its own priority

    def prepare(
        self, a1: Tensor, a1_scale: Tensor | None, a2_scale: Tensor | None, topk_weights: Tensor, topk_ids: Tensor
    ) -> Any:
        if a1_scale is not None or a2_scale is not None:
            raise ValueError("the model passed a1_scale or a2_scale; rtp_llm_mori takes unquantised tokens")
        return ExpertForwardPayload(expert_x=self.layer(a1, topk_weights, topk_ids))

    def finalize(self, payload: Any, _weights: Tensor, _ids: Tensor, _on_input: bool, extra: Any) -> Tensor:
        out = payload.fused_expert_output
        if not self.layer.case.config.partial_sums or (extra or {}).get("skip_tp_allreduce"):
            return out
        return all_reduce(out, Group.TP).to(self.layer.case.dtype)


class PassThroughExecutor(FusedMoeExpertExecutor):
    topk_ids_dtype = torch.int32  # the host's ROCm top-k would fill a copy of any other

    @classmethod
    def executor_type(cls) -> Any:
        return ExecutorType.FUSED_MOE

    def execute(
        self, payload: Any, activation: str, expert_map: Tensor | None, apply_router_weight_on_input: bool, **_: object
    ) -> Any:
        if activation not in ("SiGLU", "silu"):
            raise ValueError(f"the model asked for the activation {activation}; these experts were built for SiGLU")
        if expert_map is not None or apply_router_weight_on_input:
            raise ValueError("the model passed expert_map or apply_router_weight_on_input; rtp_llm_mori has neither")
        return CombineForwardPayload(fused_expert_output=payload.expert_x)


class RtpLlmMoriStrategy(MoeStrategy):
    priority = 1000  # the built-in strategies stay below 80

    def __init__(self, build_layer: Callable[[Any, dict[str, Tensor]], FusedMoe]) -> None:
        self._build_layer = build_layer

    def can_handle(self, config: Any) -> bool:
        """Declining would leave a built-in strategy in charge, so what cannot be served raises instead."""
        return True

    def get_attributes(self) -> Any:
        return StrategyAttributes(WholeLayerRouter, PassThroughExecutor, FusedMoEQuantConfig())

    def create_router(self, config: Any) -> WholeLayerRouter:
        self._router: WholeLayerRouter = super().create_router(config)
        return self._router

    def create_executor(self, config: Any, weights: dict[str, Tensor]) -> Any:
        """The host asks for a layer's router first, and shows the weights only now."""
        self._router.layer = self._build_layer(config, weights)
        return super().create_executor(config, weights)


def share_all_reduces(py_model: torch.nn.Module) -> None:
    """The host adds routed and shared partial sums before one all-reduce, but only where it shards every expert."""
    for module in py_model.modules():
        if getattr(module, "use_ep_shared_allreduce", False) and hasattr(module, "use_unified_tp_allreduce"):
            layer: Any = module
            router = layer.fused_moe.router
            if router.supports_skip_tp_allreduce and layer.ffn_tp_size == router.layer.case.placement.ep_size:
                layer.use_ep_shared_allreduce, layer.use_unified_tp_allreduce = False, True
