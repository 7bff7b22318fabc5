"""The executors on AITER, AMD's kernel library."""

from rtp_llm_mori.executors.aiter.experts import (
    RocmExpertsBf16,
    RocmExpertsFp4PerGroup,
    RocmExpertsFp8PerBlock,
    RocmExpertsFp8PerChannel,
)

AITER_EXECUTORS = (RocmExpertsBf16, RocmExpertsFp4PerGroup, RocmExpertsFp8PerBlock, RocmExpertsFp8PerChannel)

__all__ = [
    "AITER_EXECUTORS",
    "RocmExpertsBf16",
    "RocmExpertsFp4PerGroup",
    "RocmExpertsFp8PerBlock",
    "RocmExpertsFp8PerChannel",
]
