"""The profile reader behind `rtp-llm-mori trace`."""
