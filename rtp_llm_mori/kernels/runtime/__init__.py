"""Architectures, and launching kernels on them."""
