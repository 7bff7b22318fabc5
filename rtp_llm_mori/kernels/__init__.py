"""Triton kernels. Only `target`, `tiles` and `layout` import without Triton."""
