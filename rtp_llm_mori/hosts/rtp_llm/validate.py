"""The host's settings that the plugin cannot serve rightly, found before any weight is read."""

from collections.abc import Iterator
from typing import Any

from rtp_llm.device.device_type import is_hip

from rtp_llm_mori import MoeConfig, check_placement
from rtp_llm_mori.hosts.common.ranks import is_asked_to_send
from rtp_llm_mori.hosts.common.refusals import OWN_BALANCER, refuse
from rtp_llm_mori.hosts.rtp_llm.stepping import holds_the_same_tokens
from rtp_llm_mori.hosts.rtp_llm.weights import QUANTIZATIONS, quantization_of


def check_settings(model: Any, options: MoeConfig) -> None:
    """Raise with every reason at once. `model` is the host's `BaseModel`, not yet loaded."""
    reasons = [*_experts(model.model_config), *_ranks(model.parallelism_config), *_engine(model)]
    if model.hw_kernel_config.enable_cuda_graph:
        reasons += _graphs(model.parallelism_config, options)
    refuse(reasons)
    check_placement(options.replace(expert_num=model.model_config.expert_num), model.parallelism_config.world_size)


def _experts(config: Any) -> Iterator[str]:
    if not config.expert_num:
        yield "the model has no routed experts; start it without this launcher"
    if (method := quantization_of(config)) not in (None, *QUANTIZATIONS):
        yield f"quantization is {method}; use none or one of {', '.join(QUANTIZATIONS)}"
    if redundant := config.eplb_config.redundant_expert:
        yield f"redundant_expert is {redundant} in RTP-LLM, and {OWN_BALANCER}; set it to 0"
    if config.eplb_config.enable_eplb():
        yield f"eplb_mode is on, and {OWN_BALANCER}; set it to NONE"
    if config.phy2log_path:
        yield f"phy2log_path is {config.phy2log_path}, and {OWN_BALANCER}; leave it unset"


def _ranks(ranks: Any) -> Iterator[str]:
    if ranks.ep_size != ranks.world_size:
        yield (
            f"ep_size is {ranks.ep_size} and world_size is {ranks.world_size}, and every rank must hold "
            "whole experts; leave ep_size unset and make world_size equal tp_size * dp_size"
        )
    if ranks.ffn_disaggregate_config.enable_ffn_disaggregate:
        yield "enable_ffn_disaggregate is on, and every rank must run every layer; turn it off"


def _engine(model: Any) -> Iterator[str]:
    if not is_hip():
        yield "this is not RTP-LLM's ROCm build on an AMD GPU, and its other loaders lay weights out differently"
    for switch in ("use_deepep_moe", "use_deepep_low_latency"):
        if getattr(model.moe_config, switch):
            yield f"{switch} is on, and the plugin carries the tokens itself; turn it off"
    if (strategy := model.moe_config.moe_strategy) != "auto":
        yield f"moe_strategy is {strategy}, which the plugin would replace; leave it unset"
    if model.device_resource_config and model.device_resource_config.enable_layer_micro_batch:
        yield "enable_layer_micro_batch is on, and micro-batches cannot share the router's buffers; set it to 0"


def _graphs(ranks: Any, options: MoeConfig) -> Iterator[str]:
    if not holds_the_same_tokens(ranks):
        yield (
            "enable_cuda_graph is on with dp_size above 1 or context parallelism, so ranks could replay graphs "
            "with different round counts, or one could replay while another does not; turn it off"
        )
    elif ranks.world_size > 1 and is_asked_to_send(options) and not options.use_mori_ep:
        yield (
            f"enable_cuda_graph is on with the router {options.router}, and RTP-LLM puts torch.distributed in a "
            "blocking mode that cannot be captured; turn on use_mori_ep, or leave router unset"
        )
