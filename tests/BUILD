load("//bazel:pytest.bzl", "pytest")

py_library(
    name = "suite",
    srcs = glob(["**/*.py"]),
    data = ["//:test_data"] + glob(
        ["**"],
        exclude = [
            "**/*.py",
            "**/*.pyc",
        ],
    ),
    deps = ["//:library"],
)

SHARED_SUITE = "tests/test_expert_parallel.py"

WORLDS = [1, 2, 4, 8]

# The same cases twice for each world size: on CPU ranks, and on one card a rank.
[pytest(
    name = "ep_%d_%s_test" % (ranks, device),
    args = [SHARED_SUITE, "-k", "ranks%d" % ranks],
    gpus = ranks if device == "gpu" else 0,
) for ranks in WORLDS for device in ["cpu", "gpu"]]

test_suite(
    name = "gpu_tests",
    tags = ["manual"],
    tests = [":ep_%d_gpu_test" % ranks for ranks in WORLDS],
)

pytest(
    name = "core_test",
    args = ["tests/" + file for file in glob(["test_*.py"]) if "tests/" + file != SHARED_SUITE],
)

# One target for each folder of tests.
[pytest(
    name = folder + "_test",
    args = ["tests/" + folder],
) for folder in {file.partition("/")[0]: None for file in glob(["*/test_*.py"])}]
