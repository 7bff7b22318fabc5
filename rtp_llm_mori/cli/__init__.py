"""The `rtp-llm-mori` command: flags, and the launch of ranks.

A command's module imports torch only inside its functions, so that `--help` answers at once.
"""
