"""Triton kernels. Only `runtime.arch`, `gemm.heuristics` and `gemm.repack` import without Triton."""
