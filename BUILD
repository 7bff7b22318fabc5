package(default_visibility = ["//visibility:public"])

cc_binary(
    name = "rtp_llm_mori/_C.so",
    linkshared = True,
    deps = ["//bindings"],
)

py_library(
    name = "library",
    srcs = glob(["rtp_llm_mori/**/*.py"]),
    data = [
        "rtp_llm_mori/_C.pyi",
        ":rtp_llm_mori/_C.so",
    ],
    imports = ["."],
)

exports_files(["pyproject.toml"])
