"""Choosing a router and an executor, and reading the tuning file."""
