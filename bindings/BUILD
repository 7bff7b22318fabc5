cc_library(
    name = "bindings",
    srcs = ["module.cc"],
    copts = ["-fvisibility=hidden"],
    visibility = ["//:__pkg__"],
    deps = [
        "//cpp",
        "@python//:pybind11",
    ],
    alwayslink = True,
)
