"""What the compiler makes of the kernels for Hopper. Nothing here runs them. AMD's code is in `tests/amd`."""

import re

from rtp_llm_mori import MoeConfig
from tests.kernels.layers import CPU, Layer, needs_triton
from tests.kernels.offline import compile_instead_of_launching, default_gemms
from tests.ranks import run_ranks

pytestmark = needs_triton


def hopper_launches(format, inner, pairs):
    """For each launch: its name, whether it copies before it waits, whether it waits for rows and reports them."""
    kernels = compile_instead_of_launching("sm_90")
    layer = Layer(CPU, format, arch="sm_90", intermediate_size=inner)
    layer(*layer.random.batch(100), pairs=pairs)
    found = []
    for kernel in kernels:
        before, _ = re.split(r"griddepcontrol\.wait|ld\.acquire", ptx := kernel.asm["ptx"], maxsplit=1)
        copies_early = bool(re.search(r"cp\.async\.(c[ag]|bulk\.tensor)", before))
        found.append((kernel.name, copies_early, "ld.acquire" in ptx, ".release.add" in ptx))
    return found


def test_on_hopper_every_kernel_waits_and_those_that_are_waited_for_report():
    assert run_ranks(1, hopper_launches, "fp8_block", 128, 300, deadline_s=280)[0] == [
        ("sort_pairs", False, False, False),
        ("quantize_to_pairs", False, False, False),
        ("grouped_gemm", False, False, True),
        ("quantize_inner", False, True, True),
        ("grouped_gemm", False, True, False),
        ("sum_slots", False, False, False),
    ]


def test_a_gemm_of_one_step_loads_nothing_before_it_waits():
    (launches,) = run_ranks(1, hopper_launches, "bf16", 64, 8, deadline_s=280)
    assert [copies_early for name, copies_early, *_ in launches if name == "grouped_gemm"] == [False, False]


def hopper_mxfp4():
    return [kernel.asm["ttgir"] for *_, kernel in default_gemms("sm_90", "mxfp4", lambda tile: tile.warps == 8)]


def test_wgmma_has_finished_with_its_registers_before_the_next_step_decodes():
    (programs,) = run_ranks(1, hopper_mxfp4, deadline_s=280)
    assert {pending for program in programs for pending in re.findall(r"pendings = (\d+)", program)} == {"0"}


def every_activation():
    kernels = compile_instead_of_launching("sm_90")
    kinds = next(option.choices for option in MoeConfig.options() if option.name == "activation")
    for kind in kinds:
        layer = Layer(CPU, "bf16", arch="sm_90", activation=kind, swiglu_limit=0 if kind == "situ" else 2)
        layer(*layer.random.batch(1))
    return sum(kernel.name == "grouped_gemm" for kernel in kernels) / len(kinds)


def test_every_activation_compiles():
    """The interpreter takes Python that the compiler refuses."""
    assert run_ranks(1, every_activation, deadline_s=280) == [2]
