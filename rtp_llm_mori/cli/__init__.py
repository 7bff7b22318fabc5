"""The `rtp-llm-mori` command."""
