"""One rank's executor on rows as a router brings them. Each test runs in a process of its own."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from rtp_llm_mori import MoeConfig, factory
from rtp_llm_mori.executors.aiter import problem
from rtp_llm_mori.executors.aiter.library import load
from rtp_llm_mori.formats import FORMATS_BY_NAME, Quantization
from rtp_llm_mori.formats.fp8 import to_fnuz
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.strategy.select import choose
from tests.aiter.cards import FORMATS, FP4_TOLERANCE, needs_real, on_double, on_double_with_a_gpu
from tests.aiter.double import Double
from tests.aiter.releases import FP4, ck, flydsl, one_stage
from tests.ranks import own_gpu, run_ranks
from tests.reference import random_batch, random_weights, reference, row_error, shard, tolerance

every_card = pytest.mark.parametrize(
    "start",
    [
        pytest.param(partial(on_double, arch, Double(arch, release)), id=f"double-{arch}-{release}")
        for arch, release in (("gfx942", "0.1.17"), ("gfx950", "0.1.20"), ("gfx950", "0.1.29"))
    ]
    + [pytest.param(on_double_with_a_gpu, id="double-gpu", marks=pytest.mark.gpu)]
    + [pytest.param(own_gpu, id=arch, marks=[pytest.mark.gpu, needs_real(arch)]) for arch in FORMATS],
)

GPT_OSS = {"activation": "gpt_oss", "bias": True, "hidden_size": 320}
DEEPSEEK_V4 = {"fp8_activations": True, "swiglu_limit": 1}  # so low that it matters


class Bench:
    def __init__(self, device, format="bf16", edit=lambda weights: weights, bias=False, **fields):
        shape = {"hidden_size": 256, "intermediate_size": 256, "expert_num": 11, "moe_k": 3}
        self.config = MoeConfig(**shape | {"executor": "aiter", "max_tokens_per_rank": 16} | fields)
        self.device, self.error_flags = device, ErrorFlags(device, self.config.expert_num)
        placement = Placement(self.config.expert_num, 3, 1)  # of 11 experts, 4 to 7
        kind = (FORMATS_BY_NAME[format], torch.bfloat16, bias)
        self.case = LayerSpec(self.config, factory.probe(device), placement, *kind)
        self.weights = edit(shard(random_weights(self.config, format, bias), placement.local, device))
        self.strategy = choose(self.case)
        rounding = self.strategy.executor.rounding
        self.limit = FP4_TOLERANCE if rounding is Quantization.MXFP4 else tolerance("fp8_block" if rounding else "bf16")
        self.executor = self.strategy.executor(self.case, self.weights, self.error_flags)

    def batch(self, tokens):
        return random_batch(self.config, tokens, device=self.device)

    def run(self, x, weights, ids, count=None, scale=None, pairs=1):
        """Rows that the executor leaves alone hold 7."""
        out = torch.full((len(x), self.config.hidden_size), 7, dtype=torch.bfloat16, device=self.device)
        count = None if count is None else torch.tensor([count], dtype=torch.int32, device=self.device)
        self.executor.run(Rows(x, weights, ids, scale, count), out, pairs)
        return out.cpu()

    def is_right(self, out, *batch):
        return (
            row_error(out, reference(self.config, self.weights, *batch, self.case.placement.local.start).cpu())
            < self.limit
        )


def every_bench(device, **fields):
    formats = FORMATS[factory.probe(device).arch]
    yield from (Bench(device, format, **fields) for format in formats)
    if "mxfp4" in formats:
        yield from (Bench(device, "mxfp4", **model | fields) for model in (GPT_OSS, DEEPSEEK_V4))


def awkward_routes(start):
    for bench in every_bench(start()):
        routes = [
            ([5, 5, 5], [0.5, 0.25, 0.125]),
            ([4, 9, 4], [0.5, torch.nan, 0.25]),
            ([-1, 7, -(2**40) + 5], [torch.nan, 1, torch.inf]),
            ([3, 8, -1], [1, 1, 1]),
            ([4, 6, 7], [0, 1, 0]),
            ([6, 5, 6], [0.5, 1, -0.5]),
        ]
        ids, weights = (torch.tensor(column, device=bench.device) for column in zip(*routes, strict=True))
        x = bench.batch(len(ids))[0]
        for given in ((weights, ids), (weights.bfloat16(), ids.clamp(min=-1).int())):
            assert bench.is_right(bench.run(x, *given), x, weights, ids)
        assert bench.error_flags.take() is None


@every_card
def test_repeated_negative_foreign_and_weightless_slots(start):
    run_ranks(1, awkward_routes, start)


def counting(start):
    device, problem.MOST_ROWS = start(), 16
    for moe_k in (3, 20):
        bench = Bench(device, expert_num=23, moe_k=moe_k)  # it has experts 8 to 15
        x, weights, ids = bench.batch(40)
        ids[0], expected = 9, 0
        counts = torch.full((8,), 2**32 - 1, device=bench.device)
        real_rows = counts.new_zeros(1, dtype=torch.int32)
        assert bench.executor.count_into(counts[:7], real_rows)
        for real, live in ((0, None), (35, None), (40, 19)):
            real_rows.fill_(real)
            bench.run(x, weights, ids, live)
            expected += torch.stack([(ids[: live or real] == expert).sum() for expert in range(8, 15)])
        assert (counts - (2**32 - 1)).tolist() == [*expected.tolist(), 0]


@every_card
def test_it_counts_the_pairs_of_real_live_rows_over_several_calls(start):
    run_ranks(1, counting, start)


def stale_rows(start):
    for bench in every_bench(start()):
        for live in (0, 3, 17):
            x, weights, ids = bench.batch(40)
            x[live:], weights[live:], ids[live:, 0], ids[live:, 1] = torch.nan, torch.nan, 5, 2**20
            out = bench.run(x, weights, ids, live)
            assert bench.is_right(out[:live], x[:live], weights[:live], ids[:live])
            assert (out[live:] == 7).all() or load().takes_output
        assert bench.error_flags.take() is None


@every_card
def test_rows_past_the_count_are_not_read(start):
    run_ranks(1, stale_rows, start)


def error_flags(start):
    bench = Bench(start())
    x, weights, ids = bench.batch(20)
    ids[2, 1], ids[19, 0] = 11, 2**32 + 5
    out, good = bench.run(x, weights, ids), [row for row in range(20) if row not in (2, 19)]
    assert out[[2, 19]].isnan().all() and bench.is_right(out[good], x[good], weights[good], ids[good])
    assert "past the last expert" in bench.error_flags.take()

    assert bench.run(*bench.batch(20), count=21).isnan().all()
    assert "more rows arrived" in bench.error_flags.take()


@every_card
def test_a_bad_id_spoils_its_row_and_an_overflow_spoils_all(start):
    run_ranks(1, error_flags, start)


def odd_shapes(start):
    device = start()
    for fields in ({"intermediate_size": 352, "moe_k": 1}, {"intermediate_size": 32, "hidden_size": 512, "moe_k": 8}):
        for bench in every_bench(device, **fields):
            batch = bench.batch(12)
            assert bench.is_right(bench.run(*batch), *batch)


@every_card
def test_padded_intermediate_sizes_and_any_top_k(start):
    run_ranks(1, odd_shapes, start)


def quantised_rows(start):
    for bench in every_bench(start()):
        x, weights, ids = bench.batch(20)
        if wire := bench.strategy.wire:
            sent = wire.encode(Rows(x, weights, ids))
            out = bench.run(sent.x, weights, ids, 20, sent.scale)
            assert wire.executor_takes_it and bench.is_right(out, x, weights, ids)
            # On a GPU the wire multiplies by a reciprocal where the double divides, which tips a few FP8 ties.
            share = 2 if x.is_cuda and wire.quantization is not Quantization.MXFP4 else 4
            assert row_error(out, bench.run(x, weights, ids).float()) < bench.limit / share
        assert (wire is None) == (bench.executor.rounding in (None, Quantization.MXFP8))


@every_card
def test_rows_quantised_for_the_wire_give_what_aiter_would_make_of_them(start):
    run_ranks(1, quantised_rows, start)


def as_fnuz(weights):
    gate_up, gate_up_scale = to_fnuz(weights.gate_up, weights.gate_up_scale)
    down, down_scale = to_fnuz(weights.down, weights.down_scale)
    return replace(weights, gate_up=gate_up, gate_up_scale=gate_up_scale, down=down, down_scale=down_scale)


def ownership(start):
    device = start()
    for bench in (*every_bench(device), Bench(device, "fp8_block", as_fnuz)):
        x, weights, ids = bench.batch(9)
        unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        assert bench.is_right(bench.run(unaligned, weights, ids), x, weights, ids)
        given = bench.weights.tensors().values()
        kept = [buffer.untyped_storage() for buffer in bench.executor.buffers()]
        assert not {part.untyped_storage().data_ptr() for part in given} & {each.data_ptr() for each in kept}
        padded = bench.config.hidden_size % 256
        assert sum(each.nbytes() for each in kept) <= sum(part.nbytes for part in given) or padded


@every_card
def test_it_keeps_one_copy_of_the_weights_and_takes_either_fp8_and_unaligned_rows(start):
    run_ranks(1, ownership, start)


def split_calls(release):
    double = Double(release=release)
    problem.ADDRESSABLE = 2**22
    bench = Bench(on_double(double=double), "mxfp4", moe_k=127, expert_num=127)
    x, weights, ids = bench.batch(20)
    out = bench.run(x, weights, ids, 18)
    assert [len(call.x) for call in double.calls] == [16, 4]
    assert bench.is_right(out[:18], x[:18], weights[:18], ids[:18])


@pytest.mark.parametrize("release", ["0.1.20", "0.1.29"])
def test_rows_beyond_32_bit_offsets_take_several_calls(release):
    run_ranks(1, split_calls, release)


def gates(release):
    """Tokens are so large that the clamp, and so small that the biases, decide the result."""
    any_limit = flydsl("flydsl_moe1_afp8_wfp4_gui", has_bias=True, stage2_has_bias=True)
    double = Double(release=release)
    device, seen = on_double(double=double), []
    for fields, tuned in (
        (GPT_OSS | {"edit": lambda weights: replace(weights, gate_up_bias=None)}, {}),
        (GPT_OSS | {"max_tokens_per_rank": 128}, {}),
        (GPT_OSS | {"fp8_activations": True}, {}),
        (GPT_OSS | {"fp8_activations": True, "swiglu_limit": 2}, {(None, None, None): any_limit}),
        (GPT_OSS | {"fp4_activations": True, "hidden_size": 256}, {}),
        (DEEPSEEK_V4, {}),
        ({"fp4_activations": True, "swiglu_limit": 2}, {}),
    ):
        double.tuned, double.calls = tuned, []
        bench = Bench(device, "mxfp4", **fields)
        for tokens, size in ((1, 1), (bench.case.max_rows, 0.1), (8, 6 if bench.executor.rounding is None else 2)):
            x, weights, ids = bench.batch(tokens)
            assert bench.is_right(bench.run(x * size, weights, ids), x * size, weights, ids), (fields, tokens)
        seen.append({call.token_dtype for call in double.calls})
    return seen


@pytest.mark.parametrize("release", ["0.1.20", "0.1.29"])
def test_mxfp4_takes_biases_and_clamps_and_rounds_activations_as_asked_at_every_size(release):
    bf16, fp8, fp4 = {torch.bfloat16}, {torch.float8_e4m3fn}, {FP4}
    assert run_ranks(1, gates, release) == [[bf16, bf16, fp8, fp8, fp4, fp8, fp4]]


def one_call(release):
    double = Double(release=release)
    bench = Bench(on_double(double=double))
    x, weights, ids = bench.batch(48)
    assert bench.is_right(bench.run(x, weights, ids, pairs=48), x, weights, ids)
    (call,) = double.calls
    return call.ids.shape[1], call.kernels.tuned_for, call.output is not None


@pytest.mark.parametrize(
    ("release", "slots", "tuned_for", "in_place"),
    [("0.1.17", 4, 64, False), ("0.1.20", 4, 16, False), ("0.1.29", 3, 16, True)],
)
def test_each_release_gets_the_slots_the_load_and_the_output_that_it_can_use(release, slots, tuned_for, in_place):
    assert run_ranks(1, one_call, release) == [(slots, tuned_for, in_place)]


def chosen_kernels():
    double = Double(tuned={(4, 4, 3): one_stage(flat=1), (8, 4, 3): ck(ksplit=2)})
    bench = Bench(on_double(double=double), "fp8_block")
    for tokens, pairs in ((48, 1), (48, 90), (48, 10**6), (4, 12), (8, 12), (16, 12)):
        bench.run(*bench.batch(tokens), pairs=pairs)
    return [call.kernels.tuned_for for call in double.calls]


def test_the_load_stays_near_the_rows_and_passes_over_kernels_that_are_faulty_or_pay_for_every_row():
    assert run_ranks(1, chosen_kernels) == [[16, 32, 64, 8, 8, 16]]


def compiled_after_warmup(release):
    """With 4 slots FlyDSL's second stage changes above 2008 rows, and with 3 above 2677: inside a bucket."""
    double = Double(release=release)
    bench = Bench(on_double(double=double), "fp8_block", max_tokens_per_rank=1000)
    bench.executor.warmup()
    warm, wire = set(double.compiled), bench.strategy.wire
    x, weights, ids = bench.batch(1)
    row = wire.encode(Rows(x, weights, ids))
    for tokens, pairs in ((1, 1), (3, 9), (40, 1), (1025, 1), (1025, 3075), (2049, 2049), (2049, 6147), (3000, 1)):
        codes, weights, ids, scale = (part.expand(tokens, -1).contiguous() for part in row[:4])
        bench.run(codes, weights, ids, 1, scale, pairs)
    return double.compiled - warm


@pytest.mark.parametrize("release", ["0.1.17", "0.1.20", "0.1.29"])
def test_nothing_is_compiled_after_warmup(release):
    assert run_ranks(1, compiled_after_warmup, release) == [set()]


def moved_experts():
    for bench in every_bench(on_double(), intermediate_size=288):
        x, weights, ids = bench.batch(9)
        before = bench.run(x, weights, ids)
        for part in bench.executor.expert_tensors():
            part.view(torch.uint8)[[0, 3]] = part.view(torch.uint8)[[3, 0]]
        swapped = torch.where((ids == 4) | (ids == 7), 11 - ids, ids)
        assert row_error(bench.run(x, weights, swapped), before.float()) < 0.01


def test_experts_move_in_place_one_by_one():
    run_ranks(1, moved_experts)
