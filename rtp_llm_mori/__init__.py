"""Expert-parallel mixture-of-experts layers for inference engines on ROCm."""

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.fake_balance import FakeBalanceExpert
from rtp_llm_mori.layer import FusedMoe
from rtp_llm_mori.peers import PeerError
from rtp_llm_mori.weights import ExpertWeights

__all__ = ["ExpertWeights", "FakeBalanceExpert", "FusedMoe", "FusedMoeFactory", "MoeConfig", "PeerError"]
