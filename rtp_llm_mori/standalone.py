"""An executor with no router and no layer around it."""

import torch

from rtp_llm_mori.comm.coordinator import ALONE, Coordinator
from rtp_llm_mori.config import MoeConfig, is_balanced
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.factory import check_shape, checked_weights, layer_spec_of
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import check_libraries
from rtp_llm_mori.strategy.tuned import Tuned
from rtp_llm_mori.weights import ExpertWeights


def build_executor(config: MoeConfig, weights: ExpertWeights, *, ep_size: int = 1, rank: int = 0) -> Executor:
    """The executor that `rank` of `ep_size` would get for its experts, for a host that moves tokens itself.

    No other rank takes part. Call `run` on it, and `error_flags.take()` for the errors that a GPU found.
    """
    check_shape(config)
    if not 0 <= rank < min(ep_size, config.expert_num):
        raise ValueError(f"rank is {rank}; it must be from 0 and below both ep_size ({ep_size}) and expert_num")
    if config.weight_on_input or is_balanced(config):
        raise ValueError(
            "weight_on_input, placement_file, redundant_expert and rebalance_steps are the layer's work, "
            "which an executor alone cannot do; leave them out, or use FusedMoeFactory"
        )
    config = config.replace(router="auto", use_mori_ep=False)
    check_libraries(config)
    placement = Placement(config.expert_num, ep_size, rank)
    weights = checked_weights(weights, config, placement)
    case = layer_spec_of(weights, config, placement, (ep_size,))
    choice = Tuned.read(config, Coordinator(ALONE, config.timeout_s)).choose(case)
    with torch.cuda.device_of(weights.gate_up):
        executor = choice.strategy.executor(case, weights, ErrorFlags(case.hardware.device, config.expert_num))
        choice.apply(None, executor)
    return executor
