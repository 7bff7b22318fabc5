"""The search behind `rtp-llm-mori tune`."""
