"""Helpers that know nothing of mixtures of experts."""
