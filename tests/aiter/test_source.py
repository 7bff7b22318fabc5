"""Our calls and the double, held against a checkout of AITER."""

import inspect
import re
from collections import Counter
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from rtp_llm_mori import factory
from rtp_llm_mori.executors.aiter import AITER_EXECUTORS, library
from rtp_llm_mori.executors.aiter.kernel_table import KernelTable
from rtp_llm_mori.executors.aiter.problem import Problem
from rtp_llm_mori.spec.activation import Activation
from tests.aiter import checkout, double, layouts, test_executors
from tests.aiter.cards import pretend_card
from tests.aiter.releases import RELEASES
from tests.aiter.test_selection import DEEPSEEK_V4, GPT_OSS, layer
from tests.ranks import interpreting, run_ranks

pytestmark = pytest.mark.skipif(
    not (checkout.FOLDER and find_spec("pandas")), reason="needs pandas, and AITER_SOURCE_DIR at a checkout of AITER"
)


@pytest.mark.parametrize(
    ("path", "lines"),
    [
        ("aiter/fused_moe.py", ["global_E = expert_mask.numel()", "return nextPow2(M)", "alpha: float = 1.702"]),
        ("aiter/utility/dtypes.py", [f'"{arch}": {{"fp8": {dtype}}}' for arch, dtype in double.FP8.items()]),
        ("pyproject.toml", ['write_to = "aiter/_version.py"']),
        ("csrc/include/mx_quant_utils.h", ["kDefaultMxScaleRoundMode = MxScaleRoundMode::RoundUp"]),
    ],
)
def test_the_rules_that_we_rely_on_are_still_there(path, lines):
    assert [line for line in lines if line not in checkout.text(path)] == []


def test_the_enums_have_the_members_that_we_name():
    bound = set(re.findall(r'\.value\("(\w+)"', checkout.text("csrc/include/rocm_ops.hpp")))
    assert {"Silu", "Swiglu", *(executor.quant_type for executor in AITER_EXECUTORS)} <= bound


def offers(scratch):
    checkout.install("gfx950", scratch)
    assert library.why_unusable() is None
    aiter = library.load()
    defaults = {name: each.default for name, each in inspect.signature(aiter.fused_moe).parameters.items()}
    assert list(defaults)[:5] == list(double.TENSORS)
    assert {"doweight_stage1": False, "hidden_pad": 0, "gate_mode": "separated"}.items() <= defaults.items()
    assert list(inspect.signature(aiter.choose_kernels).parameters)[: len(double.QUESTION)] == double.QUESTION
    return aiter.steerable, aiter.takes_output, bool(aiter.spare_slots)


def test_the_double_has_a_release_that_offers_the_same(tmp_path):
    doubles = [(each.steerable, each.takes_output, each.strips_a_slot) for each in RELEASES.values()]
    assert run_ranks(1, offers, tmp_path)[0] in doubles


def shuffles(scratch):
    checkout.install("gfx950", scratch)
    real, codes = import_module("aiter.ops.shuffle"), torch.randint(256, (2, 256, 128), dtype=torch.uint8)
    calls = [("shuffle_weight", codes.view(dtype)) for dtype in (torch.bfloat16, torch.float8_e4m3fnuz, double.FP4)]
    calls += [("shuffle_weight_a16w4", codes.view(double.FP4), 16, gated) for gated in (False, True)]
    calls += [("shuffle_scale", codes.flatten(0, 1), *layout) for layout in ((), (2, True, False), (2, True, True))]
    for name, *arguments in calls:
        theirs, ours = (getattr(module, name)(*arguments) for module in (real, layouts))
        assert theirs.dtype == ours.dtype and torch.equal(layouts.bits(theirs), layouts.bits(ours)), name


def test_the_double_shuffles_as_aiter_does(tmp_path):
    run_ranks(1, shuffles, tmp_path)


def refusals(arch, scratch):
    checkout.install(arch, scratch)
    cases = [layer(format, arch) for format in ("bf16", "fp8_block", "fp8_channel")]
    if arch == "gfx950":
        cases += [layer("mxfp4", fp4_activations=True)]
    if arch == "gfx950" and library.load().steerable:
        models = (GPT_OSS, GPT_OSS | {"fp8_activations": True}, DEEPSEEK_V4 | {"fp8_activations": True})
        cases += [layer("mxfp4", ranks=ranks, **model) for model in models for ranks in (8, 16)]
    return [[each.declines(case) for each in AITER_EXECUTORS if case.format in each.formats] for case in cases]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_deepseek_and_gpt_oss_reach_it(arch, tmp_path):
    assert [said for said in run_ranks(1, refusals, arch, tmp_path)[0] if None not in said] == []


def faults_in_its_tables(scratch):
    checkout.install("gfx950", scratch)
    faults, columns = Counter(), ("model_dim", "inter_dim", "topk", "expert", "q_type", "q_dtype_w", "q_dtype_a")
    for *sizes, kind, weights, tokens in {tuple(map(row.get, columns)) for row in checkout.shipped_rows()}:
        (hidden, inner, top_k, experts), kind = map(int, sizes), kind.removeprefix("QuantType.")
        dtypes = [getattr(torch, name.removeprefix("torch.")) for name in (weights, tokens)]
        if any(kind == each.quant_type and each.operands in (None, tuple(dtypes)) for each in AITER_EXECUTORS):
            silu = Activation.of(layer().config)
            table = KernelTable(Problem(hidden, inner, top_k, kind, *dtypes, silu, False), experts, 4096, 8)
            faults.update(table._tuned_for(bucket).fault for bucket in range(13))
    return faults


def test_its_shipped_tables_hold_mostly_sound_kernels_and_some_that_ignore_the_mask(tmp_path):
    (faults,) = run_ranks(1, faults_in_its_tables, tmp_path)
    has_flat_rows = any(row.get("flat") == "1" and row["cu_num"] == "256" for row in checkout.shipped_rows())
    assert faults[None] > 0.8 * faults.total() and ("cannot skip an empty or foreign slot" in faults) == has_flat_rows


def launched(scratch):
    """What reaches each GEMM, at sizes on either side of where AITER would itself change the rounding."""
    launches = checkout.install("gfx950", scratch)
    if not library.load().steerable:
        return
    factory.probe = lambda device: pretend_card("gfx950")
    device = interpreting()
    for tokens in (1, 300):
        bench = test_executors.Bench(device, "mxfp4", max_tokens_per_rank=100, **test_executors.GPT_OSS)
        bench.run(*bench.batch(tokens), pairs=tokens)
        first, second = launches.ck_tile_1.call_args.args, launches.ck_tile_2.call_args.args
        assert first[0].shape == (tokens, 512) and first[0].dtype == second[0].dtype == torch.bfloat16
        assert first[12] is bench.executor.bias1 and second[12] is bench.executor.bias2
        assert first[13] is double.ActivationType.Swiglu and first[15] == 1  # K is not split

        bench = test_executors.Bench(device, "mxfp4", max_tokens_per_rank=100, **test_executors.DEEPSEEK_V4)
        bench.run(*bench.batch(tokens), pairs=tokens)
        first, second = launches.flydsl_1.call_args.kwargs, launches.flydsl_2.call_args.kwargs
        assert first["a"].shape == (tokens, 256) and first["a"].dtype == torch.float8_e4m3fn
        assert (first["act"], first["swiglu_limit"], first["gate_mode"]) == ("silu", 1, "interleave")
        assert first["a_dtype"] == second["a_dtype"] == "fp8" and second["expert_mask"].tolist() == [1, 1, 1, 1, 0]


def test_biases_the_clamp_and_the_rounding_reach_its_kernels(tmp_path):
    run_ranks(1, launched, tmp_path)
