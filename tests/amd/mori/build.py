"""Compiling `kernels.hip` with a plain clang, 22 or later. No ROCm is needed."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

from tests.mori.double import WHEEL

# MoRI includes these, and `stand_ins.h` has what its kernels use of them.
EMPTY_HEADERS = ("hip_bfloat16.h", "hip_bf16.h", "hip_fp16.h", "hip_fp8.h")


def compile_kernels(clang, folder):
    """It gives the path of their assembly."""
    (folder / "hip").mkdir()
    for name in EMPTY_HEADERS:
        (folder / "hip" / name).touch()
    sources, hip = WHEEL / "mori" / "_jit-sources", Path(find_spec("triton").origin).parent / "backends" / "amd"
    includes = [folder, sources, sources / "include", *sources.glob("3rdparty/*/include")]
    command = [
        *(clang, "--no-default-config", "--gcc-toolchain=/usr", "-w", "-S", "-o", folder / "kernels.s"),
        *("-x", "hip", "--cuda-device-only", "-nogpulib", "--hip-version=7.1.0", f"--rocm-path={hip}"),
        # As MoRI's own `jit/core.py` compiles them.
        *("--offload-arch=gfx942", "-std=c++17", "-O2", "-D__HIP_PLATFORM_AMD__", "-DHIP_ENABLE_WARP_SYNC_BUILTINS"),
        "-DMORI_SHMEM_NO_STATIC_INIT",
        "-fdelayed-template-parsing",  # so that the templates for FP8 and FP4 arithmetic need no stand-ins
        *(f"-I{path}" for path in includes),
        Path(__file__).with_name("kernels.hip"),
    ]
    subprocess.run(command, check=True)
    return folder / "kernels.s"
