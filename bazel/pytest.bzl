"""A py_test that hands its arguments to pytest."""

def pytest(name, args, gpus = 0):
    """With `gpus`, the target reserves that many cards, fails without them, and stays out of //...."""
    native.py_test(
        name = name,
        size = "medium",
        timeout = "long",
        srcs = ["main.py"],
        main = "main.py",
        args = args + (["-m", "gpu", "--require-gpus"] if gpus else ["-m", "'not gpu'"]),
        exec_properties = {"gpu_count": str(gpus)} if gpus else {},
        legacy_create_init = False,
        tags = ["manual", "local", "resources:gpu:%d" % gpus] if gpus else [],
        deps = [":suite"],
    )
