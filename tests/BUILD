load("//bazel:pytest.bzl", "pytest")

py_library(
    name = "suite",
    srcs = glob(["**/*.py"]),
    data = ["//:pyproject.toml"],
    deps = ["//:library"],
)

SHARED_SUITE = "tests/test_expert_parallel.py"

WORLDS = [1, 2, 4, 8]

# Every world size, on CPU ranks. The other tests are left to `make test`.
pytest(
    name = "ep_cpu_test",
    args = [SHARED_SUITE, "-n", "2"],
)

[pytest(
    name = "ep_%d_gpu_test" % ranks,
    args = [SHARED_SUITE, "-k", "ranks%d" % ranks],
    gpus = ranks,
) for ranks in WORLDS]

test_suite(
    name = "gpu_tests",
    tags = ["manual"],
    tests = [":ep_%d_gpu_test" % ranks for ranks in WORLDS],
)
