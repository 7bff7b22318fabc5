cc_library(
    name = "cpp",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//bindings:__pkg__"],
)
