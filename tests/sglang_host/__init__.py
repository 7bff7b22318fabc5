"""The real SGLang on CPU ranks. `make test-engines` runs these tests, in an environment that has it."""

from tests.sglang_host import absent  # noqa: F401  (before any of SGLang is imported)
