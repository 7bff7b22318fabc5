"""The forward path."""
