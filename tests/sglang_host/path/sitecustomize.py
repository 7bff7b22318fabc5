import tests.sglang_host  # noqa: F401  (its stand-ins, for each process of a real server)
