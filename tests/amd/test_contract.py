"""The tests of the kernels' contracts, with their code for AMD executed.

To cover a new kernel, add its scenario to SCENARIOS with the kernel's name. `test_coverage.py` fails until it is there.
"""

from functools import partial

import pytest

from rtp_llm_mori.kernels.runtime.arch import target_of
from rtp_llm_mori.routers.mori.packing import FusedPacking
from tests import test_tag_kernels as tag
from tests.aiter import cards
from tests.aiter import test_executors as aiter
from tests.aiter.double import Double
from tests.amd.running import on_amd, on_both
from tests.balancing import test_kernels as balancing
from tests.kernels import test_codes as codes
from tests.kernels import test_results as results
from tests.mori import test_kernels as mori
from tests.mori import test_packing as packing
from tests.ranks import interpreting
from tests.topk import test_kernel as topk

pytestmark = on_both


def odd_sizes(device, arch):
    results.ragged(device, "bf16")
    results.ragged(device, "fp8_channel")


def routing(device, arch):
    for check in (results.sorts, results.one_hot_expert, results.lone_pairs, results.counting):
        check(device)


def no_sort(device, arch):
    results.unsorted_rows(device, "bf16")
    results.unsorted_rows(device, "mxfp4")


def bad_inputs(device, arch):
    for format in ("bf16", "fp8_block"):
        results.stale_rows(device, format)
        results.error_flags(device, format)
    results.any_inputs(device)


def numbers(device, arch):
    results.activations(device)
    results.large_float16(device)


def every_code(device, arch):
    codes.mxfp4_codes(device, target_of(arch).decode)
    codes.fp8_codes(device)


def wire(device, arch):
    small_case = mori.small_case
    mori.small_case = lambda *args, **fields: small_case(*args, **fields | {"arch": arch})
    mori.through_the_wire(mori.interpreted)
    results.quantised_rows(device, "fp8_block")


def around_a_round(device, arch):
    for scenario in (packing.there_and_back, packing.rows_of_another_round, packing.wild_ids):
        scenario(interpreting, FusedPacking)
    tag.roll_call(interpreting)
    tag.slices_of_results(interpreting)


def gate(device, arch):
    for scenario in (topk.like_the_twin, topk.ties_and_nan, topk.mapped_counted_and_shared):
        scenario(interpreting)


def expert_map(device, arch):
    balancing.like_the_twin(interpreting)


def around_aiter(device, arch, release="0.1.20"):
    for scenario in (aiter.awkward_routes, aiter.stale_rows, aiter.error_flags, aiter.counting):
        scenario(partial(cards.on_double, arch, Double(arch, release)))


def around_aiter_in_place(device, arch):
    around_aiter(device, arch, "0.1.29")


# Each with the kernels that it is relied on to execute.
SCENARIOS = {
    odd_sizes: {"grouped_gemm", "quantize_inner", "sum_slots"},
    routing: {"count_segments", "sort_pairs"},
    no_sort: set(),
    bad_inputs: set(),
    numbers: set(),
    every_code: set(),
    wire: {"quantize_rows", "pack_blocks", "expand_rows"},
    around_a_round: {"pack_routes", "unpack_rows", "stamp", "void_unless_alike", "join_slices"},
    gate: {"choose_experts"},
    expert_map: {"map_ids", "level_ranks", "pick_replicas"},
    around_aiter: {"merge_routes", "deliver_results"},
    around_aiter_in_place: {"mark_faults"},
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_contract_holds(arch, scenario):
    assert on_amd(arch, scenario, arch) >= SCENARIOS[scenario]
