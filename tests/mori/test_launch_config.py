import os

import pytest

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.routers.mori.launch_config import LaunchConfig, candidates, check, default
from tests.mori import double
from tests.mori.layers import Layer, small_buffers, small_config
from tests.ranks import run_ranks

NODES = (8, 8)


@pytest.mark.parametrize("num_sms", [20, 80, 304])
@pytest.mark.parametrize("nodes", [(1,), (8,), NODES])
def test_defaults_and_candidates_fit_the_card(num_sms, nodes):
    buffers = small_buffers(nodes, num_sms=num_sms, expert_num=2048, moe_k=8)
    for phase in ("dispatch", "combine"):
        for size in (1, 128, 512, 1 << 20):
            found = candidates(phase, size, buffers)
            assert found[0] == default(phase, size, buffers)
            assert len(set(found)) == len(found) > 1
            for launch in found:
                check(phase, launch, buffers)
            assert max(launch.blocks for launch in found) <= num_sms
            experts = buffers.case.placement.most_per_rank
            assert all(4 * (each.warps * (experts + sum(nodes)) + experts) < 65536 for each in found)


@pytest.mark.parametrize(
    ("nodes", "launch", "name"),
    [
        (NODES, LaunchConfig(32, 8, 32), "rdma_blocks"),
        (NODES, LaunchConfig(32, 8, 0), "rdma_blocks"),
        ((8,), LaunchConfig(32, 8, 16), "rdma_blocks"),
        ((8,), LaunchConfig(128, 8), "blocks"),
        ((8,), LaunchConfig(0, 8), "blocks"),
        ((8,), LaunchConfig(64.0, 8), "blocks"),
        ((8,), LaunchConfig(64, 17), "warps"),
        ((8,), LaunchConfig(64, 2), "warps"),
        (NODES, LaunchConfig(64, 8, 32, zero_copy=True), "zero_copy"),
    ],
)
def test_a_launch_config_that_would_hang_or_lose_tokens_is_refused(nodes, launch, name):
    with pytest.raises(ValueError, match=f": {name} must be"):
        check("combine", launch, small_buffers(nodes, num_sms=80))


def last_launches():
    return [LaunchConfig(*launch[1:]) for launch in double.machine.launches][-2:]


def pinned_across_nodes():
    double.install(ranks_per_node=1)
    with FusedMoeFactory(small_config()) as factory:
        layer = Layer(factory)
        router = layer.moe.router
        assert layer.works(3)
        with pytest.raises(ValueError, match="rdma_blocks"):
            router.pin(4, {"combine": {"blocks": 32, "rdma_blocks": 32}})
        router.pin(4, {"dispatch": {"warps": 4, "rdma_blocks": 21}, "combine": {"warps": 16}})
        assert layer.works(3)
        assert last_launches() == [LaunchConfig(64, 4, 21), LaunchConfig(64, 16, 32)]
        assert layer.works(1)
        assert last_launches() == [default(phase, 1, router.buffers) for phase in ("dispatch", "combine")]


@double.needs_wheel
def test_a_pinned_launch_config_is_checked_and_serves_rounds_of_its_size():
    run_ranks(2, pinned_across_nodes)


def copying_in_some_rounds():
    double.install()
    with FusedMoeFactory(small_config()) as factory:
        for layer in (Layer(factory), Layer(factory, "fp16")):
            layer.moe.router.pin(4, {"combine": {"zero_copy": False}})
            assert layer.works(9)
            combines = [launch[0].rpartition("_")[2] for launch in double.machine.launches][-5::2]
            assert combines == ["nop2p", "nop2p", "p2p"]


@double.needs_wheel
def test_zero_copy_may_be_turned_off_for_one_size():
    run_ranks(2, copying_in_some_rounds)


def in_auto_mode():
    double.install("gfx950", num_sms=20)
    os.environ["MORI_EP_LAUNCH_CONFIG_MODE"] = "AUTO"
    with FusedMoeFactory(small_config(wire_format="mxfp4")) as factory:
        layer = Layer(factory)
        layer.moe(*layer.batch(4))
        assert last_launches()[0].blocks == 20 > default("dispatch", 4, layer.moe.router.buffers).blocks
    with FusedMoeFactory(small_config()) as factory:
        assert Layer(factory, "fp32").works()  # no table has it, and MoRI would fall back on 128 blocks
    assert os.environ["MORI_EP_LAUNCH_CONFIG_MODE"] == "AUTO"


@double.needs_wheel
def test_auto_mode_follows_moris_tables_within_the_card():
    run_ranks(2, in_auto_mode)
