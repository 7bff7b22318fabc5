"""MoRI's waits never time out, so the watchdog must end them."""

import logging
import os
import signal

import pytest
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from tests.mori import double
from tests.mori.layers import Layer, hurry_the_watchdog, small_config
from tests.ranks import try_ranks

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
