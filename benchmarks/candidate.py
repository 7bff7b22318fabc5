"""The Triton executor with its defaults, as `build(experts) -> forward(x, ids, weights, count)`."""

import torch

from rtp_llm_mori import ExpertWeights, MoeConfig
from rtp_llm_mori.executors.triton import TritonExperts
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec, probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.utils.intmath import cdiv


def executor_for(experts) -> TritonExperts:
    """Rank 0's executor for a workload's experts."""
    model, gate_up, down = experts.model, experts.gate_up, experts.down
    config = MoeConfig(
        hidden_size=model.hidden, intermediate_size=model.intermediate, expert_num=model.experts, moe_k=model.top_k
    )
    weights = ExpertWeights(gate_up.values, down.values, gate_up.scale, down.scale)
    device = gate_up.values.device
    case = LayerSpec(config, probe(device), Placement(model.experts, model.ep_size), weights.format, torch.bfloat16)
    return TritonExperts(case, weights, ErrorFlags(device, model.experts))


def build(experts):
    executor, model = executor_for(experts), experts.model

    def forward(x, ids, weights, count=None):
        out = torch.empty_like(x)
        executor.run(Rows(x, weights, ids, count=count), out, cdiv(len(x) * model.top_k, model.ep_size))
        return out

    return forward
