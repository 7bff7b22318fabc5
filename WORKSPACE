workspace(name = "rtp_llm_mori")

# Bazel's built-in rules load these. Forwarding them to the native rules means nothing is downloaded.
[local_repository(
    name = name,
    path = "bazel/stubs",
) for name in [
    "bazel_skylib",
    "rules_cc",
    "rules_java",
    "rules_python",
]]

load("//bazel:python.bzl", "python_on_path")

python_on_path(name = "python")

register_toolchains("@python//:toolchain")
