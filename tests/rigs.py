"""The router and executor pairs that the shared suite runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from rtp_llm_mori import MoeConfig
from tests.aiter import cards as aiter
from tests.mori import rigs as mori
from tests.mori.double import needs_wheel
from tests.ranks import interpreting, needs_amd_interpreter, own_gpu, poison_fresh_memory
from tests.reference import FORMATS, tolerance


def on_cpu():
    poison_fresh_memory()
    return torch.device("cpu")


@dataclass(frozen=True)
class Rig:
    name: str
    start: Callable[[], torch.device]  # runs first on each rank
    options: dict
    sizes: tuple[int, ...]  # of its worlds
    formats: tuple[str, ...] = FORMATS
    marks: tuple = ()
    on_gpu: bool = False
    nodes: int = 1

    @property
    def is_aiter(self):
        return self.options["executor"] == "aiter"

    @property
    def is_interpreted(self):
        """Whether Triton's interpreter runs the executor's kernels."""
        return not self.on_gpu and self.options["executor"] != "torch"

    @property
    def is_slow(self):
        """Interpreted GEMMs take most of a second a round."""
        return self.is_interpreted and not self.is_aiter

    @property
    def exact(self):
        """Real AITER adds atomically, and its quantisers can turn NaN into a number."""
        return not (self.is_aiter and self.on_gpu)

    def tolerance(self, format):
        return aiter.FP4_TOLERANCE if self.is_aiter and format == "mxfp4" else tolerance(format)

    def config(self, **fields):
        shape = {"hidden_size": 256, "intermediate_size": 256, "expert_num": 11, "moe_k": 3}
        return MoeConfig(**shape | self.options | fields)

    def world(self, size):
        """Values for `rig` and `size`. Test ids hold `ranks2`, `ranks4` and so on, for `-k`."""
        marks = (*self.marks, *[pytest.mark.gpu(size)] * self.on_gpu)
        return pytest.param(self, size, id=f"{self.name}-ranks{size}", marks=marks)


TORCH, TRITON, AITER = ({"executor": name} for name in ("torch", "triton", "aiter"))
MORI, LOW_LATENCY = {"use_mori_ep": True}, {"use_mori_ep": True, "router": "mori_low_latency"}
TRITON_FORMATS = ("bf16", "fp16", "mxfp4", "fp8_block", "fp8_channel")
GFX942, GFX950 = aiter.FORMATS["gfx942"], aiter.FORMATS["gfx950"]
WHEEL, REAL_MORI, CARDS = (needs_wheel,), (mori.needs_real_mori,), (1, 2, 4, 8)
GpuRig = partial(Rig, on_gpu=True)


def on_real_aiter(arch):
    formats, marks, halves = aiter.FORMATS[arch], (aiter.needs_real(arch),), mori.on_two_halves_of_a_node
    return [
        GpuRig(f"rccl-aiter-{arch}", own_gpu, AITER, CARDS, formats, marks),
        GpuRig(f"mori-aiter-{arch}", own_gpu, MORI | AITER, CARDS, formats, marks + REAL_MORI),
        GpuRig(f"mori-nodes-aiter-{arch}", halves, MORI | AITER, (2, 4, 8), formats, marks + REAL_MORI, nodes=2),
    ]


RIGS = [
    Rig("gloo-torch", on_cpu, TORCH, (1, 2, 3, 4, 8)),
    Rig("gloo-triton", interpreting, TRITON, (1, 2), TRITON_FORMATS),
    Rig("gloo-aiter-double", partial(aiter.on_double, "gfx942"), AITER, (1, 2), GFX942),
    Rig("mori-double-torch", mori.on_the_double, MORI | TORCH, (1, 2, 3, 4, 6, 8), marks=WHEEL),
    Rig("mori-double-nodes-torch", mori.on_two_double_nodes, MORI | TORCH, (2, 4, 8), marks=WHEEL, nodes=2),
    Rig("mori-ll-double-torch", mori.on_the_double, LOW_LATENCY | TORCH, (3,), marks=WHEEL),
    Rig(
        "mori-double-triton",
        mori.on_the_double_with_triton,
        MORI | TRITON,
        (2,),
        TRITON_FORMATS[:3],
        (*WHEEL, needs_amd_interpreter),
    ),
    Rig("mori-aiter-doubles", aiter.on_both_doubles, MORI | AITER, (2,), GFX950, WHEEL),
    Rig("mori-nodes-aiter-doubles", aiter.on_two_double_nodes, MORI | AITER, (4,), GFX942, WHEEL, nodes=2),
    GpuRig("nccl-triton", own_gpu, TRITON, CARDS, ("bf16", "mxfp4", "fp8_block", "fp8_channel")),
    GpuRig("mori-triton", own_gpu, MORI | TRITON, CARDS, TRITON_FORMATS, REAL_MORI),
    GpuRig("mori-ll-triton", own_gpu, LOW_LATENCY | TRITON, (2, 8), TRITON_FORMATS, REAL_MORI),
    GpuRig(
        "mori-nodes-triton", mori.on_two_halves_of_a_node, MORI | TRITON, (2, 4, 8), TRITON_FORMATS, REAL_MORI, nodes=2
    ),
    *on_real_aiter("gfx942"),
    *on_real_aiter("gfx950"),
]


def every_rig(sizes=range(1, 9), cpu=True, slow=False):
    """Parametrises `rig` and `size`. A test of few rounds can afford the `slow` rigs too."""
    rigs = (rig for rig in RIGS if (cpu or rig.on_gpu) and (slow or not rig.is_slow))
    return pytest.mark.parametrize(("rig", "size"), [rig.world(n) for rig in rigs for n in rig.sizes if n in sizes])
