"""The performance tables behind `rtp-llm-mori bench`."""
