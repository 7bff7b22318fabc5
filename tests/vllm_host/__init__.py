"""The real vLLM on CPU ranks. `make test-engines` runs these tests, in an environment that has it."""


def platform():
    """vLLM finds this through the entry point under path/."""
    return "tests.vllm_host.any_cpu.AnyCpuPlatform"
