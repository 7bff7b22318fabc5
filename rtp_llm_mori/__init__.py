"""Expert-parallel mixture-of-experts layers for inference engines on ROCm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rtp_llm_mori.comm.checkpoint import agree_on_checkpoint as agree_on_checkpoint
    from rtp_llm_mori.comm.coordinator import ALONE as ALONE
    from rtp_llm_mori.comm.coordinator import Coordinator as Coordinator
    from rtp_llm_mori.comm.coordinator import Group as Group
    from rtp_llm_mori.comm.heartbeat import with_heartbeat as with_heartbeat
    from rtp_llm_mori.config import MoeConfig as MoeConfig
    from rtp_llm_mori.executors.base import Executor as Executor
    from rtp_llm_mori.factory import FusedMoeFactory as FusedMoeFactory
    from rtp_llm_mori.hosts.transformers import from_pretrained as from_pretrained
    from rtp_llm_mori.layer.fake_balance import FakeBalanceExpert as FakeBalanceExpert
    from rtp_llm_mori.layer.module import FusedMoe as FusedMoe
    from rtp_llm_mori.layer.topk import TopK as TopK
    from rtp_llm_mori.rebalance import check_placement as check_placement
    from rtp_llm_mori.routers.base import Handle as Handle
    from rtp_llm_mori.routers.base import Router as Router
    from rtp_llm_mori.spec.activation import Activation as Activation
    from rtp_llm_mori.spec.error_flags import ErrorFlag as ErrorFlag
    from rtp_llm_mori.spec.error_flags import ErrorFlags as ErrorFlags
    from rtp_llm_mori.spec.layer_spec import LayerSpec as LayerSpec
    from rtp_llm_mori.spec.rows import Rows as Rows
    from rtp_llm_mori.standalone import build_executor as build_executor
    from rtp_llm_mori.utils.errors import PeerError as PeerError
    from rtp_llm_mori.weights import ExpertWeights as ExpertWeights

# Each is imported on first use: torch takes seconds, which `--help` and a plugin that is switched off must not pay.
_MODULES = {
    "ALONE": "comm.coordinator",
    "Activation": "spec.activation",
    "Coordinator": "comm.coordinator",
    "ErrorFlag": "spec.error_flags",
    "ErrorFlags": "spec.error_flags",
    "Executor": "executors.base",
    "ExpertWeights": "weights",
    "FakeBalanceExpert": "layer.fake_balance",
    "FusedMoe": "layer.module",
    "FusedMoeFactory": "factory",
    "Group": "comm.coordinator",
    "Handle": "routers.base",
    "LayerSpec": "spec.layer_spec",
    "MoeConfig": "config",
    "PeerError": "utils.errors",
    "Router": "routers.base",
    "Rows": "spec.rows",
    "TopK": "layer.topk",
    "agree_on_checkpoint": "comm.checkpoint",
    "build_executor": "standalone",
    "check_placement": "rebalance",
    "from_pretrained": "hosts.transformers",
    "with_heartbeat": "comm.heartbeat",
}
if not TYPE_CHECKING:  # type checkers read the imports above, and so still catch a misspelt name
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
