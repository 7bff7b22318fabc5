"""The routers on MoRI. Importing them does not import MoRI."""

from rtp_llm_mori.routers.mori.heap import MoriEPWrapper
from rtp_llm_mori.routers.mori.library import why_unusable
from rtp_llm_mori.routers.mori.router import MoriEpInternodeRouter, MoriEpIntranodeRouter, MoriEpLowLatencyRouter

__all__ = ["MoriEPWrapper", "MoriEpInternodeRouter", "MoriEpIntranodeRouter", "MoriEpLowLatencyRouter", "why_unusable"]
