"""MoRI's waits never time out, so the watchdog must end them."""

import logging
import os
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from tests.mori import double
from tests.mori.layers import Layer, hurry_the_watchdog, small_config
from tests.ranks import run_ranks, try_ranks

pytestmark = double.needs_wheel


def lose_the_last_rank(how, log):
    double.install()
    logging.basicConfig(filename=log, force=True)
    with FusedMoeFactory(small_config()) as factory:
        layers = [Layer(factory), Layer(factory)]
        if dist.get_rank() == 2:
            layers[1].moe.executor.run = lambda *_: os.kill(os.getpid(), how)
        with factory.step(6):
            layers[0].works()
            if dist.get_rank() < 2:
                hurry_the_watchdog(factory)
            return layers[1].works()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_rank_lost_between_dispatch_and_combine_ends_the_others_with_the_stall_named(how, tmp_path):
    survivors = try_ranks(3, lose_the_last_rank, how, tmp_path / "log", deadline_s=60, expendable=[2])[:2]
    assert [(each.value, each.exit_code) for each in survivors] == [(None, 1)] * 2
    log = (tmp_path / "log").read_text()
    assert all(f"rank {rank}: step 1 has stalled" in log for rank in range(2))
    assert "layer 1 " in log


def idle_after_a_refusal():
    double.install()
    with FusedMoeFactory(small_config(timeout_s=5)) as factory:
        layer = Layer(factory)
        with pytest.raises(ValueError, match="room for 1"), factory.step(1):
            layer.works(2)
        hurry_the_watchdog(factory)
        time.sleep(1.2)
        assert layer.works()


def test_a_step_that_ended_in_an_error_is_not_taken_for_a_stall():
    run_ranks(1, idle_after_a_refusal)


def waiting_after_an_error():
    double.install()
    with pytest.raises(KeyError), FusedMoeFactory(small_config()) as factory:
        layer = Layer(factory)
        factory._steps.watchdog.end_step = mock.Mock()  # as if its kernels were still spinning
        layer.works()
        hurry_the_watchdog(factory)
        raise KeyError
    time.sleep(30)


def test_a_stalled_step_is_still_watched_after_the_host_catches_an_error():
    (outcome,) = try_ranks(1, waiting_after_an_error)
    assert (outcome.error, outcome.exit_code) == (None, 1)
