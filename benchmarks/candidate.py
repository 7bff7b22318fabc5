"""The Triton executor with its defaults, as `build(experts) -> forward(x, ids, weights, count)`."""

import torch

from rtp_llm_mori import ExpertWeights, MoeConfig, Rows, build_executor
from rtp_llm_mori.utils.intmath import cdiv


def executor_for(experts):
    """Rank 0's executor for a workload's experts."""
    model, gate_up, down = experts.model, experts.gate_up, experts.down
    shape = {"hidden_size": model.hidden, "intermediate_size": model.intermediate, "expert_num": model.experts}
    config = MoeConfig(**shape, moe_k=model.top_k, executor="triton")
    # A workload without NVFP4 need not have the field.
    overall = {
        f"{name}_global_scale": getattr(getattr(experts, name), "global_scale", None) for name in ("gate_up", "down")
    }
    weights = ExpertWeights(gate_up.values, down.values, gate_up.scale, down.scale, **overall)
    return build_executor(config, weights, ep_size=model.ep_size)


def build(experts):
    executor, model = executor_for(experts), experts.model

    def forward(x, ids, weights, count=None):
        out = torch.empty_like(x)
        executor.run(Rows(x, weights, ids, count=count), out, cdiv(len(x) * model.top_k, model.ep_size))
        return out

    return forward
