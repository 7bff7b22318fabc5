"""The tests of the kernels' contracts, with their code for AMD executed."""

from functools import partial

import pytest

from rtp_llm_mori.kernels.runtime.arch import target_of
from tests.aiter import cards
from tests.aiter import test_executors as aiter
from tests.amd.running import on_amd, on_both
from tests.kernels import test_codes as codes
from tests.kernels import test_results as results
from tests.mori import test_kernels as mori

pytestmark = on_both

EXECUTOR = {
    "odd sizes": (results.ragged, "bf16"),
    "odd sizes in FP8": (results.ragged, "fp8_channel"),
    "activations": (results.activations,),
    "one hot expert": (results.one_hot_expert,),
    "sorts": (results.sorts,),
    "stale rows": (results.stale_rows, "fp8_block"),
    "error flags": (results.error_flags, "bf16"),
    "error flags in FP8": (results.error_flags, "fp8_block"),
    "one bucket": (results.one_bucket,),
    "any inputs": (results.any_inputs,),
    "quantised rows": (results.quantised_rows, "fp8_block"),
}


@pytest.mark.parametrize("name", EXECUTOR)
def test_the_executor(arch, name):
    on_amd(arch, *EXECUTOR[name])


def test_every_mxfp4_code_and_scale(arch):
    on_amd(arch, codes.mxfp4_codes, target_of(arch).decode, arch)


def test_every_fp8_code(arch):
    on_amd(arch, codes.fp8_codes, arch)


def around_a_round(device, arch):
    small_case = mori.small_case
    mori.small_case = lambda *args, **fields: small_case(*args, **fields | {"arch": arch})
    mori.renumbered(mori.interpreted)
    mori.through_the_wire(mori.interpreted)


def test_the_ids_and_the_wire(arch):
    assert on_amd(arch, around_a_round, arch) >= {"remap_ids", "pack_blocks", "expand_rows", "quantize_rows"}


def around_aiter(device, arch):
    for check in (aiter.awkward_routes, aiter.stale_rows, aiter.error_flags):
        check(partial(cards.on_double, arch))


def test_the_kernels_around_aiter(arch):
    assert on_amd(arch, around_aiter, arch) >= {"merge_routes", "deliver_results"}
