"""`check` passes on sound doubles, and names the pair and capacity where a fault is planted."""

import json
import os
from argparse import ArgumentParser
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.cli import check
from rtp_llm_mori.executors.aiter import layout
from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.executors.triton import TritonExperts
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.formats.fp8 import to_fnuz
from rtp_llm_mori.measure import timer
from rtp_llm_mori.routers.distributed import TorchDistributedRouter
from rtp_llm_mori.strategy import select
from rtp_llm_mori.tools.check import run
from tests import commands
from tests.aiter.cards import on_both_doubles, on_double
from tests.aiter.double import Double
from tests.kernels.layers import needs_triton
from tests.mori import double as mori
from tests.ranks import interpreting, run_ranks

CAPACITIES = (16, 4, 1)
SMALL = "--hidden_size 64 --intermediate_size 32"


def on_a_rank(prepare, flags, features=False):
    """The interpreter takes seconds over Triton's GEMMs, and the largest capacity over anything."""
    run.CAPACITIES, run.FEATURE_CAPACITY, timer._MAX_REPEATS = CAPACITIES, 16, 1
    if "--executor triton" not in flags:
        select.EXECUTORS = tuple(executor for executor in select.EXECUTORS if executor.name != "triton")
    if not features:
        run.features = lambda _: {}
    prepare()
    parser = ArgumentParser()
    check.add_arguments(parser)
    return check.work(parser.parse_args(["--json", *flags.split()]), torch.device("cpu"))


@pytest.fixture
def checked(tmp_path):
    def checked(prepare, flags, ranks=2, features=False):
        status = max(run_ranks(ranks, into_file, tmp_path / "report", prepare, flags, features))
        report = json.loads((tmp_path / "report").read_text())
        assert report["passed"] == (status == 0) == (not report["failures"])
        return report

    return checked


def into_file(path, prepare, flags, features=False):
    with open(path, "a") as file:
        os.dup2(file.fileno(), 1)
    return on_a_rank(prepare, flags, features)


def failed(report):
    return {(trial["strategy"], trial["capacity"]) for trial in report["trials"] if trial["failure"]}


def test_the_command_reports_and_passes_on_two_ranks():
    flags = f"--ep_size 2 --device cpu --json --executor torch --format bf16 mxfp4 {SMALL}"
    done = commands.run("check", *flags.split())
    assert done.status == 0, done.err
    report = json.loads(done.out)
    assert [device["arch"] for device in report["devices"]] == ["cpu", "cpu"]
    assert report["libraries"]["torch"] == torch.__version__
    assert [trial["capacity"] for trial in report["trials"]] == [256, 64, 32, 1] * 2
    assert all(0 < trial["error"] < trial["limit"] for trial in report["trials"])
    timings = [(each["format"], each["phase"], each["tokens"]) for each in report["timings"]]
    assert timings == [(format, *size) for format in ("bf16", "mxfp4") for size in (("decode", 16), ("prefill", 64))]
    assert all(each["total_us"] > 0 < each["experts_us"] for each in report["timings"])
    for words in ("MoriEpIntranodeRouter declines: ", "RocmExpertsBf16 (bf16) declines: It needs", "Passed: 8 trials"):
        assert words in done.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model any --moe_k 2", "drop --moe_k"),
        ("--format mxfp4 --hidden_size 48", "multiples of 32, not 48"),
        ("--hidden_size 1048576 --intermediate_size 1048576", "use a smaller shape"),
        ("--executor aitter", "executor is 'aitter'; choose one of"),
    ],
)
def test_bad_flags_get_a_message_that_names_the_cause(flags, words):
    done = commands.run("check", "--device", "cpu", "--json", *flags.split())
    assert done.status == 1 and words in done.err and "Traceback" not in done.err


def test_it_fails_when_what_was_insisted_on_cannot_run(checked):
    report = checked(int, "--executor aiter --format bf16", ranks=1)
    assert "no router and executor can run" in report["failures"][0]
    assert "not cpu" in report["verdicts"][0]["parts"]["RocmExpertsBf16"]


@mori.needs_wheel
def test_every_usable_pair_is_tried_even_if_it_is_not_the_default(checked):
    report = checked(on_both_doubles, "--format mxfp4 --expert_num 2")
    assert report["passed"] and len(report["timings"]) == 2 * len(report["trials"]) // len(CAPACITIES)
    assert {(trial["strategy"], trial["capacity"]) for trial in report["trials"]} >= {
        (f"{router} + {executor}", capacity)
        for router in ("MoriEpIntranodeRouter", "TorchDistributedRouter")
        for executor in ("RocmExpertsFp4PerGroup, sending mxfp4", "TorchExperts")
        for capacity in CAPACITIES
    }
    assert report["verdicts"][0]["parts"]["MoriEpIntranodeRouter"] == "usable if asked for: use_mori_ep is off."


@mori.needs_wheel
@pytest.mark.parametrize("factor", [2, 8])
def test_an_undersized_mori_buffer_is_caught(checked, factor):
    report = checked(partial(mori.install, undersized=factor), f"--format bf16 --max_tokens_per_rank 32 {SMALL}")
    assert failed(report) >= {("MoriEpIntranodeRouter + TorchExperts", capacity) for capacity in (32, *CAPACITIES)}
    assert not any("TorchDistributedRouter" in line for line in report["failures"])
    assert "bf16 on MoriEpIntranodeRouter + TorchExperts, capacity 32: rank " in report["failures"][0]


def test_aiter_declines_each_feature_or_gets_it_right(checked):
    report = checked(on_double, "--format bf16 fp8_block mxfp4 --expert_num 2 --executor aiter", 1, features=True)
    assert report["passed"] and len(report["features"]) > 6
    assert any("Mxfp4Fp8" in each["strategy"] for each in report["features"])


class DropsASlotInSmallBuffers(Double):
    """The buffer's size picks the kernel, and one of the kernels is wrong."""

    def fused_moe(self, hidden_states, w1, w2, topk_weight, topk_ids, **options):
        if len(hidden_states) == 8:
            topk_ids = topk_ids.index_fill(1, torch.tensor([2]), len(w1))
        return super().fused_moe(hidden_states, w1, w2, topk_weight, topk_ids, **options)


class NanForOneToken(Double):
    def fused_moe(self, hidden_states, *args, **options):
        out = super().fused_moe(hidden_states, *args, **options)
        return out.fill_(torch.nan) if len(out) <= 2 and dist.get_rank() == 1 else out


class CrashesInLargeBatches(Double):
    def fused_moe(self, hidden_states, *args, **options):
        if len(hidden_states) > 16 and dist.get_rank() == 1:
            raise RuntimeError("no suitable kernel found")
        return super().fused_moe(hidden_states, *args, **options)


def with_a_faulty(kind):
    kind.fused_moe.__wrapped__ = Double.fused_moe  # the signature that is checked at start-up
    on_double(double=kind())


def misreading_fnuz():
    on_double("gfx942")
    layout.to_encoding = lambda codes, scale, dtype: (to_fnuz(codes, scale)[0], scale)


@pytest.mark.parametrize(
    ("fault", "format", "capacities", "words"),
    [
        (partial(with_a_faulty, DropsASlotInSmallBuffers), "mxfp4", {4}, "is off by"),
        (partial(with_a_faulty, NanForOneToken), "bf16", {16, 4, 1}, "holds NaN"),
        (partial(with_a_faulty, CrashesInLargeBatches), "bf16", {16}, "rank 1: RuntimeError: no suitable kernel"),
        (misreading_fnuz, "fp8_block", {16, 4, 1}, "is off by"),
    ],
    ids=["dropped slot", "NaN", "exception", "FNUZ"],
)
def test_a_wrong_aiter_is_caught(checked, fault, format, capacities, words):
    report = checked(fault, f"--format {format} --expert_num 4 --executor aiter")
    assert {capacity for _, capacity in failed(report)} == capacities
    assert all("TorchDistributedRouter + RocmExperts" in line and words in line for line in report["failures"])


def summing_twice():
    combine = TorchDistributedRouter.combine

    def and_all_reduce(self, handle):
        combine(self, handle)
        handle.out *= self.coordinator.size

    TorchDistributedRouter.combine = and_all_reduce


def repeating_the_last_round():
    dispatch = TorchDistributedRouter.dispatch

    def stale(self, tokens, size, out):
        handle, earlier = dispatch(self, tokens, size, out), getattr(self, "earlier", None)
        self.earlier = handle.rows
        if earlier and earlier.x.shape == handle.rows.x.shape:
            handle.rows = earlier
        return handle

    TorchDistributedRouter.dispatch = stale


@pytest.mark.parametrize("fault", [summing_twice, repeating_the_last_round])
def test_a_wrong_router_is_caught(checked, fault):
    report = checked(fault, f"--format bf16 --executor torch {SMALL}")
    assert failed(report) == {("TorchDistributedRouter + TorchExperts", capacity) for capacity in CAPACITIES}
    assert report["timings"] == []


def test_by_default_every_format_and_feature_is_tried(checked):
    report = checked(int, "--executor torch --hidden_size 128 --intermediate_size 128 --expert_num 2", 1, features=True)
    tried = {(each["format"], each["feature"]) for each in report["features"]}
    assert report["passed"] and {format for format, _ in tried} == set(FORMATS_BY_NAME)
    assert tried >= set(product(("fp32", "fp8_channel", "nvfp4", "int4"), ("gelu", "biases", "clamp", "wire fp8")))
    assert tried >= {("fp16", "plain"), ("fp8_block", "float16 tokens"), ("mxfp4", "fp4 activations")}


class OnlyOneFormat(TorchExperts):
    name, formats = "narrow", (FORMATS_BY_NAME["int4_g64"],)

    def __init__(self, case, weights, error_flags):
        super().__init__(case, replace(weights, down_bias=None), error_flags)


def with_a_narrow_executor():
    select.EXECUTORS = (OnlyOneFormat, TorchExperts)
    every = run.features
    run.features = lambda case: {"biases": every(case)["biases"]}


def test_an_executor_of_a_format_that_is_tried_briefly_still_meets_every_feature(checked):
    report = checked(with_a_narrow_executor, "--hidden_size 128 --intermediate_size 128", 1, features=True)
    assert [(it["format"], it["feature"]) for it in report["features"] if it["failure"]] == [("int4_g64", "biases")]


def ignoring(what):
    build = TorchExperts.__init__

    def careless(self, case, weights, error_flags):
        if what == "biases":
            weights = replace(weights, down_bias=None)
        elif what == "the usual clamp":
            case = replace(case, config=case.config.replace(swiglu_limit=case.config.swiglu_limit or 1e9))
        else:
            case = replace(case, config=case.config.replace(**{what: getattr(MoeConfig(), what)}))
        build(self, case, weights, error_flags)

    TorchExperts.__init__ = careless


@pytest.mark.parametrize(
    ("what", "caught"),
    [
        ("biases", {"biases", "gpt_oss biases"}),
        ("activation", {"relu", "gpt_oss"}),
        ("swiglu_limit", {"clamp", "gpt_oss clamp"}),
        ("swiglu_alpha", {"gpt_oss alpha"}),
        ("situ_linear_beta", {"situ caps"}),
        ("the usual clamp", {"gpt_oss"}),
    ],
)
def test_an_executor_that_ignores_a_feature_is_caught(checked, what, caught):
    report = checked(partial(ignoring, what), f"--format fp8_block --executor torch {SMALL}", 1, features=True)
    assert not failed(report) and caught <= {each["feature"] for each in report["features"] if each["failure"]}
    assert not report["passed"]


def interpreted(gain):
    interpreting()
    run.CAPACITIES, real = (6,), TritonExperts.run

    def scaled(self, rows, out, expected_pairs):
        real(self, rows, out, expected_pairs)
        out *= gain

    TritonExperts.run, run.time_pair = scaled, lambda _: []


@needs_triton
@pytest.mark.parametrize(("gain", "ranks"), [(1, 2), (1.01, 1)])
def test_our_fp8_kernels_may_not_be_off_by_one_percent(checked, gain, ranks):
    flags = "--format fp8_block --executor triton --hidden_size 128 --intermediate_size 128 --expert_num 2"
    report = checked(partial(interpreted, gain), flags, ranks)
    assert report["passed"] if gain == 1 else "the median row is off by" in report["failures"][0]


def sound_then_misplaced(path, flags):
    """The second time, rank 1's experts are in the wrong order, in the model alone."""
    statuses = [into_file(path / "sound", int, flags)]
    build = TorchExperts.__init__

    def reversed_in_the_model(self, case, weights, error_flags):
        build(self, case, weights, error_flags)
        if case.placement.rank == 1 and case.config.router == "auto":
            self.down = self.down.flip(0)

    TorchExperts.__init__ = reversed_in_the_model
    return [*statuses, into_file(path / "misplaced", int, flags)]


def test_a_models_logits_are_held_against_one_ranks(tmp_path):
    from tests.transformers_host.checkpoints import small_checkpoint

    folder = small_checkpoint(tmp_path / "model")
    assert run_ranks(2, sound_then_misplaced, tmp_path, f"--model {folder} --executor torch")[0] == [0, 1]
    sound, misplaced = (json.loads((tmp_path / name).read_text()) for name in ("sound", "misplaced"))
    assert sound["logits"]["error"] < 1e-5
    assert (sound["config"]["hidden_size"], sound["trials"][0]["format"]) == (64, "fp32")
    assert not failed(misplaced) and "from one rank's" in misplaced["failures"][0]
