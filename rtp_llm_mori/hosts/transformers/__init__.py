"""Hugging Face Transformers as a host."""

from rtp_llm_mori.hosts.transformers.loading import from_pretrained

__all__ = ["from_pretrained"]
