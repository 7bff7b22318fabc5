"""The executors on AITER, AMD's kernel library."""

from rtp_llm_mori.executors.aiter.base import RocmExperts
from rtp_llm_mori.executors.aiter.experts import (
    RocmExpertsBf16,
    RocmExpertsFp4PerGroup,
    RocmExpertsFp8PerBlock,
    RocmExpertsFp8PerChannel,
    RocmExpertsMxfp4Bf16,
    RocmExpertsMxfp4Fp8,
)

AITER_EXECUTORS = (
    RocmExpertsBf16,
    RocmExpertsFp4PerGroup,
    RocmExpertsMxfp4Fp8,
    RocmExpertsMxfp4Bf16,
    RocmExpertsFp8PerBlock,
    RocmExpertsFp8PerChannel,
)

__all__ = [
    "AITER_EXECUTORS",
    "RocmExperts",
    "RocmExpertsBf16",
    "RocmExpertsFp4PerGroup",
    "RocmExpertsFp8PerBlock",
    "RocmExpertsFp8PerChannel",
    "RocmExpertsMxfp4Bf16",
    "RocmExpertsMxfp4Fp8",
]
