"""Executors run a rank's experts."""
