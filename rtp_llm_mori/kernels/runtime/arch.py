"""What the kernels do differently from one architecture to the next."""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class Decode(str, Enum):
    """How MXFP4 codes become bfloat16. Each way has its own order of bits; see `gemm/mxfp4.py`."""

    BF16 = "bf16"
    FP8 = "fp8"
    NATIVE = "native"


@dataclass(frozen=True)
class Target:
    warp_size: int = 32  # threads in a warp
    num_xcds: int = 1  # each with its own L2 cache
    shared_bytes: int = 64 * 1024  # that one program may use
    fp8: bool = True  # whether its matrix units take FP8
    decode: Decode = Decode.BF16
    hopper: bool = False  # it has wgmma and tensor descriptors, and its kernels overlap by PDL
    cdna: bool = False  # gfx942 or gfx950, for whose compiled code some loads are shaped
    options: tuple[tuple[str, Any], ...] = ()  # for Triton's compiler

    def register_cap(self, registers: int) -> dict[str, int]:
        """The option that holds a thread to about so many."""
        return {"waves_per_eu": 512 // registers} if self.cdna else {"maxnreg": registers}


def target_of(arch: str) -> Target:
    small_mfma = ("matrix_instr_nonkdim", 16)
    if arch == "gfx942":
        return Target(64, 8, decode=Decode.FP8, cdna=True, options=(small_mfma, ("kpack", 2)))
    if arch == "gfx950":
        return Target(64, 8, 160 * 1024, decode=Decode.NATIVE, cdna=True, options=(small_mfma,))
    if arch.startswith("gfx"):
        return Target(64 if arch.startswith("gfx9") else 32, fp8=False, decode=Decode.NATIVE)
    if arch == "sm_90":
        return Target(shared_bytes=227 * 1024, hopper=True, options=(("launch_pdl", True),))
    if arch.startswith("sm_"):
        return Target(shared_bytes=99 * 1024, fp8=int(arch[3:]) >= 89)
    return Target()
