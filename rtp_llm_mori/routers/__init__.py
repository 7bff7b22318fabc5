"""Routers carry tokens between ranks."""
