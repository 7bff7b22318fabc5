"""What the compiler makes of the kernels for cards that CI does not have. Nothing here runs them."""

import re
from importlib.metadata import version
from unittest import mock

import pytest
from packaging.version import Version

from rtp_llm_mori.kernels.runtime.arch import target_of
from tests.kernels.layers import CPU, FORMATS, Layer, needs_triton
from tests.kernels.offline import compile_instead_of_launching, default_gemms, matrix_loops, pass_for_2_gib
from tests.ranks import run_ranks

pytestmark = needs_triton

MATRIX_INSTRUCTIONS = {
    "gfx942": {"bf16": "16x16x16_bf16", "fp16": "16x16x16_f16", "fp8": "16x16x32_fp8_fp8"},
    "gfx950": {"bf16": "16x16x32_bf16", "fp16": "16x16x32_f16", "fp8": "16x16x128_f8f6f4"},
}
MOST_INSTRUCTIONS_A_WEIGHT = {"gfx942": 3.0, "gfx950": 1.6}


def assert_fits(arch, kernel, label):
    assembly = kernel.asm["amdgcn"]
    assert re.search(r"\.vgpr_spill_count: +0", assembly), f"{label} spills"
    assert re.search(r"\.private_segment_fixed_size: +0", assembly), f"{label} uses scratch memory"
    assert kernel.metadata.shared <= target_of(arch).shared_bytes, f"{label} needs too much LDS"


def amd_gemms(arch, format, large):
    """Vector instructions a weight in the inner loop of each tile that decodes few tokens."""
    wanted = MATRIX_INSTRUCTIONS[arch]["bf16" if format == "mxfp4" else format.partition("_")[0]]
    weight_bytes, costs = {"mxfp4": 0.5, "bf16": 2, "fp16": 2}.get(format, 1), []
    wide_loads, shape = {"buffer_load_dwordx4"}, {}
    if large:
        pass_for_2_gib(weights=large == "all")
        shape = {"hidden": 7168, "inner": 2048}  # DeepSeek-V3's, which grows that large
    if large == "all":
        wide_loads |= {"global_load_dwordx4", "global_load_lds_dwordx4"}
    for tile, kernel in default_gemms(arch, format, **shape):
        assert_fits(arch, kernel, tile)
        assert set(re.findall(r"v_mfma_(?:scale_)?f32_(\w+)", kernel.asm["amdgcn"])) == {wanted}, tile
        weights = tile.block_n * tile.block_k / (64 * tile.warps)  # of one lane in one step
        loops = matrix_loops(kernel.asm["amdgcn"])
        assert len(loops) >= tile.tail_sizes
        for loop in loops:
            assert sum(map(loop.count, wide_loads)) * 16 >= weights * weight_bytes, f"{tile} has narrow loads"
            if tile.block_m == 16:
                costs.append(sum(name.startswith("v_") and "mfma" not in name for name in loop) / weights)
    return costs


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("large", [None, "scratch", "all"])
def test_every_default_gemm_suits_amd(arch, format, large):
    (costs,) = run_ranks(1, amd_gemms, arch, format, large, deadline_s=280)
    if format == "mxfp4":
        print(f"{arch}, Triton {version('triton')}: {min(costs):.2f} to {max(costs):.2f} instructions a weight")
        if Version(version("triton")) >= Version("3.9"):  # the budget is for the current compiler
            assert max(costs) <= MOST_INSTRUCTIONS_A_WEIGHT[arch]


def amd_helpers(arch):
    kernels = compile_instead_of_launching(arch)
    with mock.patch("rtp_llm_mori.kernels.gemm.kernel.Gemm.add"):
        for format, sizes in (("fp8_block", (1, 32, 256, 1024, 2048, 2049)), ("fp8_channel", (1,))):
            layer = Layer(CPU, format, arch=arch, hidden_size=7168, intermediate_size=1, expert_num=8, moe_k=8)
            for rows in sizes:
                layer(*(part.expand(rows, -1) for part in layer.random.batch(1)), count=rows)
    for kernel in kernels:
        assert_fits(arch, kernel, kernel.name)
    return {kernel.name for kernel in kernels}


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_other_kernels_suit_amd(arch):
    (names,) = run_ranks(1, amd_helpers, arch, deadline_s=280)
    assert names >= {"count_segments", "sort_pairs", "quantize_inner", "sum_slots"}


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
    return [kernel.asm["ttgir"] for _, kernel in default_gemms("sm_90", "mxfp4", lambda tile: tile.warps == 8)]


def test_wgmma_has_finished_with_its_registers_before_the_next_step_decodes():
    (programs,) = run_ranks(1, hopper_mxfp4, deadline_s=280)
    assert {pending for program in programs for pending in re.findall(r"pendings = (\d+)", program)} == {"0"}
