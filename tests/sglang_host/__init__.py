"""The real SGLang on CPU ranks. `make test-engines` runs these tests, in an environment that has it."""
