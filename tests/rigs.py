"""The router and executor pairs that the shared suite runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

from rtp_llm_mori import MoeConfig
from tests.aiter import cards as aiter
from tests.mori import rigs as mori
from tests.mori.double import needs_wheel
from tests.ranks import own_gpu, poison_fresh_memory
from tests.reference import FORMATS, tolerance


def on_cpu():
    poison_fresh_memory()
    return torch.device("cpu")


@dataclass(frozen=True)
class Rig:
    name: str
    start: Callable[[], torch.device]  # runs first on each rank
    options: dict = field(default_factory=dict)
    formats: tuple[str, ...] = FORMATS
    cpu_sizes: tuple[int, ...] = ()
    gpu_sizes: tuple[int, ...] = ()
    marks: tuple = ()
    exact: bool = True  # real AITER adds atomically, and its quantisers can turn NaN into a number

    def tolerance(self, format):
        has_fp4_activations = format == "mxfp4" and self.options.get("executor") == "aiter"
        return aiter.FP4_TOLERANCE if has_fp4_activations else tolerance(format)

    def config(self, **fields):
        shape = {"hidden_size": 256, "intermediate_size": 256, "expert_num": 11, "moe_k": 3}
        return MoeConfig(**shape | self.options | fields)


MORI = {"use_mori_ep": True, "executor": "torch"}
LOW_LATENCY = {"router": "mori_low_latency"}
REAL_MORI = {
    "options": {"use_mori_ep": True, "executor": "triton"},
    "formats": ("bf16", "fp16", "mxfp4", "fp8_block", "fp8_channel"),
    "marks": (mori.needs_real_mori,),
}
AITER, MORI_AITER = {"executor": "aiter"}, {"use_mori_ep": True, "executor": "aiter"}


def on_real_aiter(arch):
    common = {"formats": aiter.FORMATS[arch], "exact": False}
    alone, with_mori = (aiter.needs_real(arch),), (aiter.needs_real(arch), mori.needs_real_mori)
    halves = mori.on_two_halves_of_a_node
    return [
        Rig(f"rccl-aiter-{arch}", own_gpu, AITER, gpu_sizes=(1, 2, 4, 8), marks=alone, **common),
        Rig(f"mori-aiter-{arch}", own_gpu, MORI_AITER, gpu_sizes=(1, 2, 4, 8), marks=with_mori, **common),
        Rig(f"mori-nodes-aiter-{arch}", halves, MORI_AITER, gpu_sizes=(2, 4, 8), marks=with_mori, **common),
    ]


def on_aiter_double(name, start, options, arch, sizes, marks=()):
    return Rig(name, partial(start, arch), options, aiter.FORMATS[arch], cpu_sizes=sizes, marks=marks)


RIGS = [
    Rig("gloo-torch", on_cpu, cpu_sizes=(1, 2, 3, 4, 8)),
    Rig(
        "nccl-triton",
        own_gpu,
        {"executor": "triton"},
        formats=("bf16", "mxfp4", "fp8_block", "fp8_channel"),
        gpu_sizes=(1, 2, 4, 8),
    ),
    Rig("mori-double-torch", mori.on_the_double, MORI, cpu_sizes=(1, 2, 3, 4, 6, 8), marks=(needs_wheel,)),
    Rig("mori-double-nodes-torch", mori.on_two_double_nodes, MORI, cpu_sizes=(2, 4, 8), marks=(needs_wheel,)),
    Rig("mori-ll-double-torch", mori.on_the_double, MORI | LOW_LATENCY, cpu_sizes=(3,), marks=(needs_wheel,)),
    Rig("mori-ll-triton", own_gpu, gpu_sizes=(2, 8), **REAL_MORI | {"options": LOW_LATENCY | {"executor": "triton"}}),
    Rig("mori-triton", own_gpu, gpu_sizes=(1, 2, 4, 8), **REAL_MORI),
    Rig("mori-nodes-triton", mori.on_two_halves_of_a_node, gpu_sizes=(2, 4, 8), **REAL_MORI),
    on_aiter_double("gloo-aiter-double", aiter.on_double, AITER, "gfx942", (1, 2)),
    on_aiter_double("mori-aiter-doubles", aiter.on_both_doubles, MORI_AITER, "gfx950", (2,), (needs_wheel,)),
    on_aiter_double("mori-nodes-aiter-doubles", aiter.on_two_double_nodes, MORI_AITER, "gfx942", (4,), (needs_wheel,)),
    *on_real_aiter("gfx942"),
    *on_real_aiter("gfx950"),
]


def every_rig(sizes=range(1, 9), cpu=True):
    """Parametrises `rig` and `size`. Test ids hold `ranks2`, `ranks4` and so on, for `-k`."""
    cases = [(rig, size, rig.marks) for rig in RIGS for size in rig.cpu_sizes if cpu]
    cases += [(rig, size, (pytest.mark.gpu(size), *rig.marks)) for rig in RIGS for size in rig.gpu_sizes]
    return pytest.mark.parametrize(
        ("rig", "size"),
        [pytest.param(rig, n, id=f"{rig.name}-ranks{n}", marks=marks) for rig, n, marks in cases if n in sizes],
    )
