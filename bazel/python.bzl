"""Makes the python3 on PATH, with its torch and pybind11, the toolchain of this build."""

_QUERY = """
import sys, sysconfig, pybind11
print(sys.executable, sysconfig.get_path("include"), pybind11.get_include(), sep="\\n")
"""

_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

cc_library(
    name = "pybind11",
    hdrs = glob(["python_include/**/*.h", "pybind11_include/**/*.h"]),
    includes = ["pybind11_include", "python_include"],
    visibility = ["//visibility:public"],
)

py_runtime(name = "runtime", interpreter_path = "{interpreter}", python_version = "PY3")

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(name = "toolchain", toolchain = ":runtimes", toolchain_type = "@bazel_tools//tools/python:toolchain_type")
"""

def _python_on_path(repository):
    answer = repository.execute(["python3", "-c", _QUERY])
    if answer.return_code:
        fail("python3 needs pybind11; run `make test`, then `source .venv/bin/activate`.\n" + answer.stderr)
    interpreter, python_include, pybind11_include = answer.stdout.splitlines()
    repository.symlink(python_include, "python_include")
    repository.symlink(pybind11_include, "pybind11_include")
    repository.file("BUILD", _BUILD.format(interpreter = interpreter))

python_on_path = repository_rule(_python_on_path, local = True, environ = ["PATH"])
