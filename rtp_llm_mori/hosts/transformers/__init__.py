"""Hugging Face Transformers as a host. Importing this registers `experts_implementation="rtp_llm_mori"`."""

# ruff: noqa: E402  # an old release would fail at the imports, and not say why
from rtp_llm_mori.utils.versions import require

require("transformers", "5.17", "loading a Transformers model")
require("safetensors", "0.8", "loading a Transformers model")

from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from rtp_llm_mori.hosts.transformers.implementation import EXPERTS_IMPLEMENTATION, experts_forward
from rtp_llm_mori.hosts.transformers.loading import from_pretrained

__all__ = ["EXPERTS_IMPLEMENTATION", "from_pretrained"]

ExpertsInterface.register(EXPERTS_IMPLEMENTATION, experts_forward)
FP8ExpertsInterface.register(EXPERTS_IMPLEMENTATION, experts_forward)
