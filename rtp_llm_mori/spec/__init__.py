"""Plain data that routers, executors and kernels share."""
