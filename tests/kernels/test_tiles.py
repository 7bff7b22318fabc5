"""The choice of tiles, and what warm-up covers. No kernel is compiled."""

from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch

from rtp_llm_mori.executors.triton import TritonExperts
from rtp_llm_mori.formats import BF16, FORMATS_BY_NAME, FP8_BLOCK, FP32
from rtp_llm_mori.kernels.gemm import heuristics
from rtp_llm_mori.kernels.gemm.repack import Sizes
from rtp_llm_mori.kernels.runtime.arch import target_of
from tests.kernels.layers import CPU, FORMATS, Layer, needs_triton
from tests.kernels.offline import SHAPES


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942", "gfx950", "gfx1100"])
def test_any_shape_and_load_has_a_usable_default_and_alternatives(arch):
    target = target_of(arch)
    for format, (hidden, inner, experts), power in product(FORMATS, [*SHAPES, (32, 32, 0)], range(0, 22, 3)):
        sizes = Sizes.of(FORMATS_BY_NAME[format], target.decode, hidden, inner)
        problem = heuristics.GemmProblem(
            target, 132, FORMATS_BY_NAME[format], experts, 2 * sizes.inner, sizes.inputs, sizes.panel, True
        )
        offered = heuristics.candidates(problem, 2**power)
        assert offered[0] == heuristics.choose(problem, 2**power) and 4 <= len(offered) <= 34


@pytest.mark.parametrize("pairs", [1, 2, 8])
def test_a_few_long_rows_keep_many_bytes_in_flight(pairs):
    mixtral_down = heuristics.GemmProblem(target_of("sm_90"), 132, BF16, 4, 4096, 14336, 64, False)
    tile = heuristics.choose(mixtral_down, pairs)
    assert tile.stages * tile.block_n * tile.block_k * 2 >= 64 * 1024


@needs_triton
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"block_m": 24}, "powers of two"),
        ({"block_k": 0}, "powers of two"),
        ({"stages": 0}, "stages 2 to 8"),
        ({"block_n": 256}, "FP8 takes a block_n"),
        ({"descriptors": True}, "for Hopper"),
        ({"tail_sizes": 3}, "narrowest"),
        ({"block_m": 1024, "block_n": 128}, "registers"),
    ],
)
def test_a_tile_from_a_file_is_checked(fields, reason):
    with pytest.raises(ValueError, match=f"down cannot use .*{reason}"):
        Layer(CPU, "fp8_block", arch="gfx942").executor.pin(1, {"down": fields})


@needs_triton
def test_it_says_why_it_declines(monkeypatch):
    case = Layer(CPU, "mxfp4").case
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "needs a GPU" in TritonExperts.declines(case)
    case = replace(case, hardware=replace(case.hardware, device=torch.device("cuda"), arch="gfx90a"))
    assert TritonExperts.declines(case) is None
    assert "bfloat16 activations" in TritonExperts.declines(replace(case, dtype=torch.float16))
    assert "float32" in TritonExperts.declines(replace(case, format=FP32, dtype=torch.float32))
    assert "gfx90a has no FP8" in TritonExperts.declines(replace(case, format=FP8_BLOCK))
    monkeypatch.setattr("rtp_llm_mori.executors.triton.kernel_libraries", lambda: {"triton": "3.5.1+rocm7.1.git1a2b"})
    assert "Triton 3.6 or later, not 3.5.1" in TritonExperts.declines(case)


def record_variants(monkeypatch, arch):
    """The set that every later launch adds itself to, as Triton tells launches apart."""
    variants = set()

    def kind(arg):
        small = arg.ptr_range() < 2**31 if arch.startswith("gfx") and hasattr(arg, "ptr_range") else None
        return getattr(arg, "dtype", type(arg)), small

    def record(launch, grid, *args):
        variants.add((launch.kernel.fn, launch.constants, *launch.options.items(), *map(kind, args)))

    monkeypatch.setattr("rtp_llm_mori.kernels.runtime.launch.Launch.through_triton", record)
    return variants


@needs_triton
@pytest.mark.parametrize(("arch", "format"), list(product(["sm_90", "gfx942"], ["bf16", "mxfp4", "fp8_block"])))
def test_warmup_makes_every_launch_that_a_later_call_needs(arch, format, monkeypatch):
    launches = record_variants(monkeypatch, arch)
    layer = Layer(CPU, format, arch=arch, ep_size=2, expert_num=16, moe_k=6, max_tokens_per_rank=5000)
    layer.executor.pin(40, {"down": {"stages": 5 if arch == "sm_90" else 2, "block_n": 64, "warps": 2}})
    layer.executor.warmup()
    warm = set(launches)
    for rows, dtype in product((1, 13, 22, 90, 350, 1400, 2731, 10000), (torch.int32, torch.int64)):
        x, weights, ids = layer.random.batch(rows)
        for pairs in (1, 37, rows * 3, rows * 6):
            layer(x, weights, ids.to(dtype), pairs=pairs)
            layer(x, weights.bfloat16(), ids.to(dtype), count=rows, pairs=pairs)
    assert launches == warm


def layer_with_a_huge_chunk():
    layer = Layer(CPU, "fp8_block", arch="gfx942", ep_size=5, hidden_size=384, moe_k=4, max_tokens_per_rank=10**6)
    layer.executor.case = replace(layer.case, hardware=replace(layer.case.hardware, device=torch.device("meta")))
    return layer


@needs_triton
def test_warmup_needs_no_more_scratch_than_its_first_run(monkeypatch):
    from rtp_llm_mori.kernels.runtime.launch_plan import LaunchPlan

    record_variants(monkeypatch, "gfx942")
    sizes, call = [], LaunchPlan.__call__
    monkeypatch.setattr(LaunchPlan, "__call__", lambda *args: sizes.append(call(*args).nbytes))
    layer_with_a_huge_chunk().executor.warmup()
    assert sizes[0] == max(sizes) > 2**31


@needs_triton
def test_warmup_meets_every_mix_of_buffers_under_and_over_2_gib(monkeypatch):
    launches, layer = record_variants(monkeypatch, "gfx942"), layer_with_a_huge_chunk()
    layer.executor.warmup()
    warm = set(launches)
    for rows, pairs in product(range(500_000, 5_000_001, 250_000), (1, 200, 10**6)):
        layer(*(part.to("meta").expand(rows, -1) for part in layer.random.batch(1)), pairs=pairs)
    assert launches == warm


@needs_triton
def test_on_amd_a_buffer_of_2_gib_gets_a_kernel_of_its_own(monkeypatch):
    from rtp_llm_mori.kernels.runtime import launch

    class Kernel(list):
        def __getitem__(self, grid):
            return lambda tensor, **_: self.append(tensor.numel()) or mock.Mock()

    monkeypatch.setattr(launch, "_HIP", True)
    monkeypatch.setattr(launch, "torch", mock.Mock(Tensor=torch.Tensor))
    run = launch.Launch(kernel := Kernel(), ())
    for size in (16, 32, 2**31, 2**32):
        run((1, 1, 1), torch.empty(size, dtype=torch.uint8, device="meta"))
    assert kernel == [16, 2**31]
