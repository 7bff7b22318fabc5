"""Expert-parallel mixture-of-experts layers for inference engines on ROCm."""

from typing import TYPE_CHECKING, Any

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.layer.fake_balance import FakeBalanceExpert
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.utils.errors import PeerError
from rtp_llm_mori.weights import ExpertWeights

if TYPE_CHECKING:
    from rtp_llm_mori.hosts.transformers import from_pretrained

__all__ = [
    "ExpertWeights",
    "FakeBalanceExpert",
    "FusedMoe",
    "FusedMoeFactory",
    "MoeConfig",
    "PeerError",
    "from_pretrained",
]


def __getattr__(name: str) -> Any:
    """Transformers takes seconds to import, and other hosts may not have it."""
    if name == "from_pretrained":
        from rtp_llm_mori.hosts import transformers

        return getattr(transformers, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
