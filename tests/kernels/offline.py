"""Compiling the executor's launches for a card that is not there. It patches Triton, so give it a process."""

import os
from dataclasses import asdict, astuple
from types import SimpleNamespace

from torch import Tensor

from rtp_llm_mori.kernels.gemm import heuristics
from tests.kernels.layers import CPU, Layer

# Hidden, intermediate, local experts: DeepSeek-V3, Qwen3-30B-A3B, gpt-oss-120b, Mixtral, Granite.
SHAPES = ((7168, 2048, 32), (2048, 768, 128), (2880, 2880, 16), (4096, 14336, 4), (1024, 512, 32))


def compile_instead_of_launching(arch):
    """The list that every later launch's compiled kernel is added to."""
    os.environ.pop("TRITON_INTERPRET", None)
    import triton
    from triton.backends.compiler import GPUTarget

    from rtp_llm_mori.kernels.runtime.launch import Launch

    target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)
    card = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**card))
    kernels = []

    def compile_only(self, grid, *args):
        kernels.append(self.kernel.warmup(*args, *self.constants, grid=grid, **self.options))

    Launch.through_triton = compile_only
    return kernels


def default_tiles(problem):
    """Every tile that this matrix gets by default, over the usual shapes and any load."""
    found = set()
    for hidden, inner, experts in SHAPES:
        n, k = (2 * inner, hidden) if problem.first else (hidden, inner)
        sized = problem._replace(
            num_sms=132 if problem.target.hopper else 304, experts=experts, n=n, k=k + -k % problem.panel
        )
        found |= {heuristics.choose(sized, 2**power) for power in range(20)}
    return found


def pass_for_2_gib(weights):
    """Have Triton's AMD backend take tokens and scratch, and maybe the weights too, for 2 GiB or more."""
    from triton.backends.amd.compiler import HIPBackend

    HIPBackend.is_within_2gb = staticmethod(lambda arg: isinstance(arg, Tensor) and not weights)


def default_gemms(arch, format, wanted=lambda tile: True, hidden=2880, inner=768):
    """Each matrix's name with each default tile and its compiled kernel. 2880 fits no tile, and 768 is short."""
    kernels = compile_instead_of_launching(arch)
    layer = Layer(CPU, format, arch=arch, bias=True, hidden_size=hidden, intermediate_size=inner, expert_num=1, moe_k=1)
    for name, problem in layer.executor.problems.items():
        for tile in sorted(filter(wanted, default_tiles(problem)), key=astuple):
            layer.executor.pin(1, {name: asdict(tile)})
            layer(*layer.random.batch(16), pairs=1)
            yield (
                name,
                tile,
                [kernel for kernel in kernels if kernel.name == "grouped_gemm"][-2 if problem.first else -1],
            )
