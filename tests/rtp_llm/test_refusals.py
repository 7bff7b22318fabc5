"""What the plugin cannot do rightly stops the server, by name."""

import sys

import pytest
import torch

from tests.ranks import run_ranks
from tests.rtp_llm.scenario import Checkpoint, Scenario
from tests.rtp_llm.servers import started, unstarted

pytestmark = pytest.mark.usefixtures("host")
BIAS = "partial_moe_weights.intermediate_weight2.bias"


def serving(**fields):
    return Scenario(checkpoints=(Checkpoint(**fields),))


def _refusal(scenario, host_flags=(), on_rocm=True):
    manager = unstarted(scenario, host_flags)
    sys.modules["rtp_llm_mori.hosts.rtp_llm.validate"].is_hip = lambda: on_rocm
    with pytest.raises(ValueError) as refusal:
        manager.start()
    return str(refusal.value), manager.models[0].weight is not None


def test_every_bad_setting_is_named_before_weights_are_read(monkeypatch):
    monkeypatch.setenv("RTP_LLM_MORI_ROUTER", "torch_distributed")
    scenario = Scenario(
        checkpoints=(Checkpoint(method="modelopt_fp4"),),
        tp_size=2,
        ep_size=1,
        redundant_expert=2,
        eplb=True,
        phy2log_path="map.json",
        enable_layer_micro_batch=1,
        enable_ffn_disaggregate=True,
        enable_cuda_graph=True,
    )
    flags = ["--use_deepep_moe", "1", "--use_deepep_low_latency", "1", "--moe_strategy", "no_auant_cpp"]
    for message, loaded in run_ranks(2, _refusal, scenario, flags, False):
        assert not loaded
        assert [" ".join(line.split()[:3]).rstrip(",;") for line in message.splitlines()[1:]] == [
            "quantization is modelopt_fp4",
            "redundant_expert is 2",
            "eplb_mode is on",
            "phy2log_path is map.json",
            "ep_size is 1",
            "enable_ffn_disaggregate is on",
            "this is not",
            "use_deepep_moe is on",
            "use_deepep_low_latency is on",
            "moe_strategy is no_auant_cpp",
            "enable_layer_micro_batch is on",
            "enable_cuda_graph is on",
        ]


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (Scenario(dp_size=2, enable_cuda_graph=True), "different round counts"),
        (Scenario(tp_size=2, context_parallel=True, enable_cuda_graph=True), "different round counts"),
        (serving(experts=0), "no routed experts"),
        (serving(uses_factory=False), "could not attach: Model does not build its experts"),
        (serving(extra_keys=(BIAS,)), f"would be ignored: {BIAS}"),
        (serving(format="fp8_block", width=96), "a multiple of 128, not 96"),
    ],
    ids=["graphs dp", "graphs cp", "dense", "own experts", "bias", "straddling blocks"],
)
def test_the_server_stops_with_the_reason(scenario, reason):
    for message, _ in run_ranks(scenario.world_size, _refusal, scenario):
        assert reason in message


def _never_loaded():
    with pytest.raises(RuntimeError, match="could not attach"):
        started(Scenario(checkpoints=()))


def test_a_host_that_starts_without_the_plugin_is_stopped():
    run_ranks(1, _never_loaded)


def _odd_calls():
    manager = started(Scenario())
    fused_moe = manager.models[0].py_model.layers[0].fused_moe
    routed = (manager.batch(3), torch.ones(3, 2), torch.zeros(3, 2, dtype=torch.int32))
    odd = {"activation": "gelu", "expert_map": torch.ones(4), "apply_router_weight_on_input": True, "a1_scale": 1.0}
    for name, value in odd.items():
        with pytest.raises(ValueError, match=name):
            fused_moe(*routed, **{name: value})


def test_arguments_that_would_change_the_result_are_not_ignored():
    run_ranks(1, _odd_calls)
