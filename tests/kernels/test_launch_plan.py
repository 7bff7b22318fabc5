"""A script's later calls, which skip Triton. No kernel is compiled."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.layers import CPU, Layer, needs_triton
from tests.kernels.offline import compile_instead_of_launching
from tests.ranks import run_ranks

pytestmark = needs_triton


@pytest.fixture
def launches(monkeypatch):
    """The arguments of every launch that skips Triton."""
    made = []
    compiled = SimpleNamespace(run=lambda *args: made.append(args), function="function", packed_metadata="metadata")
    monkeypatch.setattr("rtp_llm_mori.kernels.runtime.launch.Launch.through_triton", lambda *_: compiled)
    monkeypatch.setattr("rtp_llm_mori.kernels.runtime.launch_plan.current_stream", lambda: len(made))
    return made


def test_each_call_launches_with_its_own_tensors_scratch_rows_and_stream(launches):
    from rtp_llm_mori.kernels.runtime.launch import Launch
    from rtp_llm_mori.kernels.runtime.launch_plan import LaunchPlan

    plan = LaunchPlan(8, (torch.empty(7, 4), None, torch.empty(7, 2)))
    x, missing, out = plan.arguments
    first, second = plan.scratch(8, 3, torch.int32), plan.scratch(8, 100, torch.bfloat16)
    plan.add(Launch(None, ("constant",)), (1, 2, 3), x, missing, first, plan.rows, 5)
    plan.add(Launch(None, ()), (4, 5, 6), second, out)
    plan((torch.empty(7, 4), None, torch.empty(7, 2)))
    for rows in (8, 5):
        tensors, stream = (torch.empty(rows, 4), None, torch.empty(rows, 2)), len(launches)
        scratch = plan(tensors)
        start, head = scratch.data_ptr(), (stream, "function", "metadata", None, None, None)
        assert launches[stream:] == [
            (1, 2, 3, *head, tensors[0].data_ptr(), None, start, rows, 5, "constant"),
            (4, 5, 6, *head, start + 256, tensors[2].data_ptr()),
        ]
        assert second.data_ptr() == start + 256 and len(scratch) >= 256 + 1600


def with_a_compile_hook():
    compile_instead_of_launching("sm_90")
    import triton

    described = []
    # It returns true, so that nothing is compiled.
    triton.knobs.runtime.jit_cache_hook = lambda compile, **_: described.append(compile["specialization_data"]) or True
    layer = Layer(CPU, "mxfp4", arch="sm_90")
    layer(*layer.random.batch(5))
    return [json.loads(text) for text in described]


def test_a_host_may_install_a_compile_hook():
    (launches,) = run_ranks(1, with_a_compile_hook)
    gemms = [launch for launch in launches if launch["name"].endswith("grouped_gemm")]
    assert [launch["constant_vals"][-1]["block_k"] >= 64 for launch in gemms] == [True, True]
