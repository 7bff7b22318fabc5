"""What MoRI needs of the system, so that an error can name the piece that is missing."""

import os
import platform
import re
import sys
from pathlib import Path

TESTED_VERSION = "1.2.4"
INSTALL = f"pip install amd-mori=={TESTED_VERSION}"
_WHEELS = {(3, 10): (2, 35), (3, 12): (2, 39)}  # each Python that has one, and the glibc that it needs
_OF_ROCM = re.compile(r"lib(amd|hsa|roc|hip)")
# The wheel links these and bundles none. Ubuntu 24.04's names; gRPC brings abseil, RE2 and c-ares.
_PACKAGES = "libgrpc++1.51t64 libprotobuf32t64 libpci3 libdrm-amdgpu1 libnuma1"


def why_it_did_not_load(error: Exception) -> str:
    """The cause of an error from importing MoRI, and its fix."""
    text = str(error)
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "mori":
        return _why_no_wheel() or f"MoRI is not installed; run `{INSTALL}`."
    if missing := re.search(r"([^\s/]+): cannot open shared object file", text):
        name = missing[1]
        if _OF_ROCM.match(name):
            fix = "which is part of ROCm 7; install that, or add its lib folder to LD_LIBRARY_PATH"
        elif name.startswith("libmori"):
            fix = f"which is its own; run `{INSTALL} --force-reinstall`"
        else:
            fix = f"a system library that its wheel does not bundle; on Ubuntu 24.04, run `apt install {_PACKAGES}`"
        return f"MoRI does not load: it needs {name}, {fix}."
    if newer := re.search(r"version .((?:GLIBC|GLIBCXX|CXXABI)_[\d.]+). not found", text):
        return (
            f"MoRI does not load: it needs {newer[1]}, which this system (glibc {platform.libc_ver()[1]}) lacks; "
            "use a newer image, or build MoRI from source."
        )
    return f"MoRI does not load ({text}); it needs ROCm 7, AMD GPUs and `{INSTALL}`."


def why_it_did_not_compile() -> str:
    """MoRI compiles its kernels on first use, and only warns if that fails."""
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    if not (hipcc := root / "bin/hipcc").is_file():
        return f"there is no {hipcc}; set ROCM_PATH to the folder that holds ROCm's bin/hipcc"
    if not (header := root / "include/hip/hip_ext_ocp.h").is_file():
        return f"there is no {header}; it needs the headers of ROCm 7 or later"
    return f"{hipcc} failed, as MoRI's warning above says; it needs a clang newer than 19, as in ROCm 7"


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _why_no_wheel() -> str | None:
    python, glibc = sys.version_info[:2], platform.libc_ver()[1]
    if python in _WHEELS and release(glibc) >= _WHEELS[python]:
        return None
    wheels = " and ".join(f"Python {a}.{b} with glibc {c}.{d} or later" for (a, b), (c, d) in _WHEELS.items())
    return (
        f"MoRI is not installed, and `{INSTALL}` has wheels only for {wheels}. This is Python {python[0]}.{python[1]} "
        f"with glibc {glibc or 'absent'}; use one of those, or build MoRI from source."
    )
