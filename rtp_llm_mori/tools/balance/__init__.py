"""The `balance` command."""
