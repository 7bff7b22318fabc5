"""`use_mori_ep` inside the host, over MoRI's double."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.aiter.cards import FP4_TOLERANCE, on_both_doubles
from tests.mori.double import needs_wheel
from tests.mori.rigs import on_the_double
from tests.ranks import run_ranks
from tests.reference import tolerance
from tests.rtp_llm.scenario import Checkpoint, Scenario
from tests.rtp_llm.servers import started

pytestmark = [needs_wheel, pytest.mark.usefixtures("host")]


def on_mori(scenario, **options):
    on_the_double(arch=scenario.arch)
    return started(scenario, use_mori_ep=True, executor="torch", max_tokens_per_rank=8, **options)


def _speculate(scenario):
    manager = on_mori(scenario)
    group = dist.get_rank() // scenario.tp_size
    errors = [manager.run(tokens, model) for tokens, model in ((1 + 20 * group, 0), (1, 1), (19, 0))]
    if group:  # by now the other group has stopped
        errors += [manager.run(2, 1), manager.run(9, 0)]
    routers = {type(layer.router).__name__ for model in (0, 1) for layer in manager.layers(model)}
    manager.stop()
    return errors, routers


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(tp_size=2, checkpoints=(Checkpoint("mxfp4"), Checkpoint("mxfp4", depth=1, seed=1))),
        Scenario(dp_size=2, arch="gfx942", checkpoints=(Checkpoint("fp8_block"), Checkpoint(depth=1, experts=6))),
    ],
    ids=["tp2", "dp2"],
)
def test_a_model_and_its_draft_run_on_mori(scenario):
    for errors, routers in run_ranks(2, _speculate, scenario):
        assert all(error < tolerance("bf16") for error in errors)
        assert routers == {"MoriEpIntranodeRouter"}


def _on_aiter(scenario):
    on_both_doubles(scenario.arch)
    manager = started(scenario, use_mori_ep=True, max_tokens_per_rank=8)
    error, strategy = manager.run(11), manager.layers()[0].strategy
    manager.stop()
    return error, strategy.executor.name


@pytest.mark.parametrize("host", ["stand-in"], indirect=True)  # a checkout imports more of AITER than the double has
@pytest.mark.parametrize(
    ("arch", "format", "limit"), [("gfx950", "mxfp4", FP4_TOLERANCE), ("gfx942", "fp8_block", tolerance("fp8_block"))]
)
def test_aiter_is_chosen_and_takes_the_hosts_weights(arch, format, limit):
    scenario = Scenario(tp_size=2, arch=arch, checkpoints=(Checkpoint(format, width=256, depth=1),))
    for error, executor in run_ranks(2, _on_aiter, scenario):
        assert error < limit
        assert executor == "aiter"


def _capture():
    manager = on_mori(Scenario(tp_size=2, enable_cuda_graph=True))
    watchdog = manager.layers()[0]._steps.watchdog
    with (
        mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True),
        mock.patch(
            "rtp_llm_mori.comm.communicator._bytes",
            side_effect=AssertionError("only the host's collectives can be captured"),
        ),
        mock.patch.object(watchdog, "end_step", side_effect=AssertionError("a replay would report a stale step")),
    ):
        return manager.run(5)


def test_a_pass_can_open_inside_the_hosts_graph_capture():
    """The host begins its capture and only then calls `forward`. Here the capture is pretended."""
    assert all(error < tolerance("bf16") for error in run_ranks(2, _capture))
