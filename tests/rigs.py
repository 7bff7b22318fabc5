"""The router and executor pairs that the shared suite runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from rtp_llm_mori import MoeConfig
from tests.mori import rigs as mori
from tests.mori.double import needs_wheel
from tests.ranks import own_gpu, poison_fresh_memory
from tests.reference import FORMATS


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

    def config(self, **fields):
        shape = {"hidden_size": 256, "intermediate_size": 256, "expert_num": 11, "moe_k": 3}
        return MoeConfig(**shape | self.options | fields)


MORI = {"use_mori_ep": True, "executor": "torch"}
REAL_MORI = {
    "options": {"use_mori_ep": True, "executor": "triton"},
    "formats": ("bf16", "fp16", "mxfp4", "fp8_block", "fp8_channel"),
    "marks": (mori.needs_real_mori,),
}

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
    Rig("mori-triton", own_gpu, gpu_sizes=(1, 2, 4, 8), **REAL_MORI),
    Rig("mori-nodes-triton", mori.on_two_halves_of_a_node, gpu_sizes=(2, 4, 8), **REAL_MORI),
]


def every_rig(sizes=range(1, 9), cpu=True):
    """Parametrises `rig` and `size`. Test ids hold `ranks2`, `ranks4` and so on, for `-k`."""
    cases = [(rig, size, rig.marks) for rig in RIGS for size in rig.cpu_sizes if cpu]
    cases += [(rig, size, (pytest.mark.gpu(size), *rig.marks)) for rig in RIGS for size in rig.gpu_sizes]
    return pytest.mark.parametrize(
        ("rig", "size"),
        [pytest.param(rig, n, id=f"{rig.name}-ranks{n}", marks=marks) for rig, n, marks in cases if n in sizes],
    )
