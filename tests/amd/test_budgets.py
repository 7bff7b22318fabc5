"""What the compiler must keep making of the kernels for AMD cards. `make budgets` holds Triton 3.7 to it as well."""

import re
from importlib.metadata import version
from unittest import mock

import pytest
from packaging.version import Version

from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.kernels.runtime.arch import target_of
from tests.amd.device.assembly import parse
from tests.amd.estimates import default_estimates, goes_to_lds, load_bytes
from tests.amd.running import ARCHS, FORMATS
from tests.kernels.layers import CPU, Layer, needs_triton
from tests.kernels.offline import compile_instead_of_launching, pass_for_2_gib
from tests.ranks import run_ranks

pytestmark = [needs_triton, pytest.mark.parametrize("arch", ARCHS)]

MATRIX_INSTRUCTIONS = {
    "gfx942": {"bf16": "16x16x16_bf16", "fp8": "16x16x32_fp8_fp8"},
    "gfx950": {"bf16": "16x16x32_bf16", "fp8": "16x16x128_f8f6f4"},
}
MOST_SPILLS = 64  # of a tile whose registers are capped, and none of them in its loop
MOST_INSTRUCTIONS_A_WEIGHT = {"gfx942": 3.0, "gfx950": 1.3}  # of MXFP4 at decode
FEWEST_BYTES_IN_FLIGHT = 20 * 1024  # of a program at decode, in BF16 and FP8
BUDGETED = [format for format in FORMATS if format != "fp16"]  # whose code is BF16's


def is_current():
    """Older releases load nothing straight into LDS, and schedule less well."""
    return Version(version("triton")) >= Version("3.9")


def loads(loop):
    return [instruction for instruction in loop if load_bytes(instruction)]


def drains(loop):
    return any(instruction.modifiers.get("vmcnt") == 0 for instruction in loop)


def essentials(arch, format, tile, estimate):
    """Whether each holds, by what it is."""
    opcodes = {instruction.opcode for loop in estimate.loops for instruction in loop}
    native = "v_mfma_f32_" + MATRIX_INSTRUCTIONS[arch]["fp8" if format.startswith("fp8") else "bf16"]
    bits = int(FORMATS_BY_NAME[format].bits)  # without the scales' share
    weight_bytes = tile.block_n * tile.block_k * bits / 8 / (64 * tile.warps)  # of a lane
    may_spill = not is_current() and tile.registers and arch == "gfx950" and format in ("nvfp4", "int4")
    return {
        "it fits a CU": estimate.programs >= 1,
        "no spills": may_spill or estimate.spills <= (MOST_SPILLS if tile.registers else 0),
        "no spills in a loop": may_spill or not any(opcode.startswith("scratch") for opcode in opcodes),
        "native matrix instructions": {opcode for opcode in opcodes if "mfma" in opcode} == {native},
        "a loop for each tail": len(estimate.loops) >= tile.tail_sizes,
        "weights in loads of 16 bytes": all(
            sum(16 for load in loop if load_bytes(load) == 16) >= weight_bytes for loop in estimate.loops
        ),
    }


def budgets(arch, format, tile, estimate, is_widest):
    loop, is_fp8, is_decode = estimate.loops[0], format.startswith("fp8"), tile.block_m == 16
    held = {"no operand in unswizzled LDS": not estimate.unswizzled_operands}
    streamed = sum(load_bytes(load) for load in loads(loop) if "nt" in load.modifiers)
    if is_decode:
        held["non-temporal weights"] = streamed >= 16
    if is_widest:
        held["cached weights"] = not streamed
        held["two waves a SIMD"] = estimate.waves >= 2
    if format == "bf16" or is_fp8:
        if is_decode:
            held["bytes in flight"] = estimate.bytes_in_flight >= FEWEST_BYTES_IN_FLIGHT
        if is_widest:
            held["most work on the matrix units"] = estimate.matrix_cycles > max(
                estimate.vector_cycles, estimate.lds_cycles
            )
    if is_widest and is_fp8:
        held["two programs a CU"] = estimate.programs >= 2
    if is_widest and format == "bf16" and arch == "gfx942":
        held["waves that take turns"] = any(instruction.opcode == "s_setprio" for instruction in loop)
    if format == "mxfp4":
        held["no load under 4 bytes"] = min(map(load_bytes, loads(loop))) >= 4
        if is_decode and is_current():
            held["a quick decode"] = estimate.vector_instructions_a_weight <= MOST_INSTRUCTIONS_A_WEIGHT[arch]
    if format in ("bf16", "mxfp4") and arch == "gfx950" and is_current():
        held["loads straight into LDS"] = any(map(goes_to_lds, loads(loop)))
        held["no wait for all loads"] = not any(map(drains, estimate.loops))
    return held


def missed_budgets(arch, format):
    estimates, missed = default_estimates(arch, format), []
    widest = max(tile.block_m for _, tile, _ in estimates)
    for matrix, tile, estimate in estimates:
        held = essentials(arch, format, tile, estimate) | budgets(arch, format, tile, estimate, tile.block_m == widest)
        if (format, matrix, tile.block_m) == ("fp8_channel", "gate_up", widest):
            held["one rescaling, at the end"] = not any(
                "fma_f32" in it.opcode and "mfma" not in it.opcode for it in estimate.loops[0]
            )
        missed += [(what, matrix, tile) for what, holds in held.items() if not holds]
    return missed


@pytest.mark.parametrize("format", BUDGETED)
def test_every_default_gemm_keeps_its_budgets(arch, format):
    assert run_ranks(1, missed_budgets, arch, format, deadline_s=280) == [[]]


def missed_past_2_gib(arch, format, weights):
    """With DeepSeek-V3's sizes, which grow that large."""
    pass_for_2_gib(weights)
    return [
        (what, matrix, tile)
        for matrix, tile, estimate in default_estimates(arch, format, hidden=7168, inner=2048)
        for what, holds in essentials(arch, format, tile, estimate).items()
        if not holds
    ]


@pytest.mark.parametrize("format", ["bf16", "mxfp4", "fp8_block"])
@pytest.mark.parametrize("large", ["scratch", "weights too"])
def test_with_buffers_past_2_gib_they_keep_the_essentials(arch, format, large):
    assert run_ranks(1, missed_past_2_gib, arch, format, large != "scratch", deadline_s=280) == [[]]


def other_kernels(arch):
    """The names of those that fit, and how often the sum of one row waits among the loads of its results."""
    kernels = compile_instead_of_launching(arch)
    with mock.patch("rtp_llm_mori.kernels.gemm.kernel.Gemm.add"):
        for format, sizes in (("fp8_block", (1, 32, 256, 1024, 2048, 2049)), ("fp8_channel", (1,))):
            layer = Layer(CPU, format, arch=arch, hidden_size=7168, intermediate_size=1, expert_num=8, moe_k=8)
            for rows in sizes:
                layer(*(part.expand(rows, -1) for part in layer.random.batch(1)), count=rows)
    for kernel in kernels:
        assert re.search(r"\.private_segment_fixed_size: +0", kernel.asm["amdgcn"]), f"{kernel.name} spills"
        assert kernel.metadata.shared <= target_of(arch).shared_bytes, f"{kernel.name} needs too much LDS"
    code = parse(next(it for it in kernels if it.name == "sum_slots").asm["amdgcn"], "sum_slots").instructions
    results = [at for at, instruction in enumerate(code) if load_bytes(instruction) >= 8][-8:]
    waits = sum("vmcnt" in instruction.modifiers for instruction in code[results[0] : results[7]])
    return {kernel.name for kernel in kernels}, waits


def test_the_other_kernels_fit_and_the_sums_loads_go_together(arch):
    ((names, waits),) = run_ranks(1, other_kernels, arch, deadline_s=280)
    assert names >= {"count_segments", "sort_pairs", "quantize_inner", "sum_slots"}
    assert waits <= (1 if arch == "gfx950" else 0)  # there the compiler holds back the last load
