"""Our router over MoRI's real kernels gives the right answer, and the bits that it gives over the double."""

import os

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from tests.amd.mori.build import compile_kernels
from tests.amd.mori.launch import use_real_kernels
from tests.mori import double
from tests.mori.layers import Layer, small_config
from tests.mori.rigs import on_the_double
from tests.ranks import run_ranks
from tests.reference import reference, row_error, tolerance

CLANG = os.environ.get("MORI_CLANG")
pytestmark = [pytest.mark.amd_interpreted, pytest.mark.skipif(not CLANG, reason="run `make test-mori-kernels`")]

# Each rank's tokens in each call: even, with an idle rank, and in several chunks.
CALLS = ((3, 3, 3), (0, 4, 1), (9, 1, 6))
# Options, the weights' format, and a kernel that must have run.
CASES = {
    "plain": ({}, "bf16", "EpCombineIntraNodeKernel_bf16_p2p"),
    "low latency": ({"router": "mori_low_latency"}, "bf16", "EpDispatchIntraNodeLLKernel_bf16"),
    "FP8 on the wire": ({"wire_format": "fp8", "hidden_size": 256}, "bf16", "EpDispatchIntraNodeKernel_fp8_fnuz"),
    "float16": ({}, "fp16", "EpCombineIntraNodeKernel_f32_p2p"),
    "uneven experts and long rows": ({"expert_num": 7, "moe_k": 3, "hidden_size": 2880}, "bf16", None),
}


@pytest.fixture(scope="module")
def assembly(tmp_path_factory):
    return compile_kernels(CLANG, tmp_path_factory.mktemp("mori"))


def outputs(fields, format, assembly):
    on_the_double(num_sms=3)
    if assembly:
        use_real_kernels(assembly)
    with FusedMoeFactory(small_config(**fields)) as factory:
        layer, found = Layer(factory, format), []
        for tokens in CALLS:
            batch = layer.batch(tokens[dist.get_rank()])
            found.append(layer.moe(*batch))
            limit = tolerance("fp8_block" if "wire_format" in fields else format)
            assert row_error(found[-1], reference(layer.config, layer.weights, *batch)) < limit
    return found, {name for name, *_ in double.machine.launches}


@pytest.mark.parametrize("case", CASES)
def test_rounds_on_three_ranks(case, assembly):
    fields, format, kernel = CASES[case]
    real, doubled = (run_ranks(3, outputs, fields, format, path, deadline_s=280) for path in (assembly, None))
    for (found, launched), (expected, _) in zip(real, doubled, strict=True):
        assert kernel is None or kernel in launched
        assert all(map(torch.equal, found, expected))
