"""One rank's executor on rows as a router brings them. Each test runs in a process of its own."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from rtp_llm_mori import MoeConfig, factory
from rtp_llm_mori.executors.aiter import experts
from rtp_llm_mori.formats import BF16, FORMATS_BY_NAME, Quantization
from rtp_llm_mori.formats.fp8 import to_fnuz
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.strategy.select import choose
from tests.aiter.cards import FORMATS, FP4_TOLERANCE, needs_real, on_double, on_double_with_a_gpu
from tests.aiter.double import Double
from tests.ranks import own_gpu, run_ranks
from tests.reference import random_batch, random_weights, reference, row_error, shard, tolerance

every_card = pytest.mark.parametrize(
    "start",
    [pytest.param(partial(on_double, arch), id=f"double-{arch}") for arch in FORMATS]
    + [pytest.param(on_double_with_a_gpu, id="double-gpu", marks=pytest.mark.gpu)]
    + [pytest.param(own_gpu, id=arch, marks=[pytest.mark.gpu, needs_real(arch)]) for arch in FORMATS],
)


class Bench:
    def __init__(self, device, format="bf16", edit=lambda weights: weights, **fields):
        shape = {"hidden_size": 256, "intermediate_size": 256, "expert_num": 11, "moe_k": 3}
        self.config = MoeConfig(**shape | fields, executor="aiter", max_tokens_per_rank=16)
        self.device, self.error_flags = device, ErrorFlags(device, self.config.expert_num)
        placement = Placement(self.config.expert_num, 3, 1)  # of 11 experts, 4 to 7
        self.limit = FP4_TOLERANCE if format == "mxfp4" else tolerance(format)
        self.case = LayerSpec(self.config, factory.probe(device), placement, FORMATS_BY_NAME[format], torch.bfloat16)
        self.weights = edit(shard(random_weights(self.config, format), placement.local, device))
        self.strategy = choose(self.case)
        self.executor = self.strategy.executor(self.case, self.weights, self.error_flags)

    def batch(self, tokens):
        return random_batch(self.config, tokens, device=self.device)

    def run(self, x, weights, ids, count=None, scale=None):
        """Rows that the executor leaves alone hold 7."""
        out = torch.full((len(x), self.config.hidden_size), 7, dtype=torch.bfloat16, device=self.device)
        count = None if count is None else torch.tensor([count], dtype=torch.int32, device=self.device)
        self.executor.run(Rows(x, weights, ids, scale, count), out, 1)
        return out.cpu()

    def is_right(self, out, *batch):
        return (
            row_error(out, reference(self.config, self.weights, *batch, self.case.placement.local.start).cpu())
            < self.limit
        )


def every_bench(device, **fields):
    return (Bench(device, format, **fields) for format in FORMATS[factory.probe(device).arch])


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


def stale_rows(start):
    for bench in every_bench(start()):
        for live in (0, 3, 17):
            x, weights, ids = bench.batch(40)
            x[live:], weights[live:], ids[live:, 0], ids[live:, 1] = torch.nan, torch.nan, 5, 2**20
            out = bench.run(x, weights, ids, live)
            assert bench.is_right(out[:live], x[:live], weights[:live], ids[:live])
            assert (out[live:] == 7).all()
        assert bench.error_flags.take() is None


@every_card
def test_rows_past_the_count_are_neither_read_nor_written(start):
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
        assert (wire is None) == (bench.case.format == BF16)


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
        assert sum(each.nbytes() for each in kept) <= sum(part.nbytes for part in given) + 64


@every_card
def test_it_keeps_one_copy_of_the_weights_and_takes_either_fp8_and_unaligned_rows(start):
    run_ranks(1, ownership, start)


def split_calls():
    double = Double()
    experts.ADDRESSABLE = 2**22
    bench = Bench(on_double(double=double), "mxfp4", moe_k=127, expert_num=127)
    x, weights, ids = bench.batch(20)
    out = bench.run(x, weights, ids, 18)
    assert [len(rows) for rows, _ in double.calls] == [16, 4]
    assert bench.is_right(out[:18], x[:18], weights[:18], ids[:18]) and (out[18:] == 7).all()


def test_rows_beyond_32_bit_offsets_take_several_calls():
    run_ranks(1, split_calls)


def warmed_sizes():
    double = Double()
    Bench(on_double(double=double), "fp8_block").executor.warmup()
    return {(len(rows), rows.dtype) for rows, _ in double.calls}


def test_warmup_reaches_every_row_bucket_in_the_dtype_that_will_arrive():
    assert run_ranks(1, warmed_sizes) == [{(rows, torch.float8_e4m3fn) for rows in (1, 2, 4, 8, 16, 32, 48)}]
