"""A shared expert as one more slot on every rank, and one more column of every token's routes."""

from dataclasses import replace

import torch

from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.weights import ExpertWeights


def with_shared_slot(case: LayerSpec, weights: ExpertWeights, shared: ExpertWeights) -> LayerSpec:
    """What routers and executors see of a layer whose routed experts are `case`."""
    config, placement = case.config, case.placement
    if config.weight_on_input:
        raise ValueError("with weight_on_input a shared expert cannot run as a slot; run it beside the layer")
    if _kind(shared) != _kind(weights):
        raise ValueError(
            f"shared is {_kind(shared)}, and the routed experts are {_kind(weights)}; "
            "pass one like them, or run it beside the layer"
        )
    moe_k = config.moe_k + 1
    config = config.replace(moe_k=moe_k, expert_num=max(config.expert_num, moe_k), expert_group_num=1)
    return replace(
        case, config=config, placement=replace(placement, expert_num=placement.expert_num + placement.ep_size)
    )


def append_shared(weights: ExpertWeights, shared: ExpertWeights) -> ExpertWeights:
    last = shared.tensors()
    return ExpertWeights(**{name: torch.cat([part, last[name]]) for name, part in weights.tensors().items()})


def _kind(weights: ExpertWeights) -> str:
    parts = (f"{name} {part.dtype}" for name, part in weights.tensors().items())
    return f"{weights.format.name} on {weights.gate_up.device} ({', '.join(parts)})"
