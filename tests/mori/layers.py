"""Small cases and layers for the MoRI tests."""

import torch
import torch.distributed as dist

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.formats import BF16
from rtp_llm_mori.routers.mori.buffers import Buffers, Kernel
from rtp_llm_mori.spec.layer_spec import Hardware, LayerSpec
from rtp_llm_mori.spec.placement import Placement
from tests.reference import activation_dtype, random_batch, random_weights, reference, row_error, shard, tolerance


def small_config(**fields):
    shape = {"hidden_size": 64, "intermediate_size": 32, "expert_num": 8, "moe_k": 2, "max_tokens_per_rank": 4}
    return MoeConfig(**shape | {"use_mori_ep": True, "executor": "torch"} | fields)


def small_case(ranks_per_node=(2,), arch="gfx942", num_sms=304, dtype=torch.bfloat16, device="cpu", **fields):
    config, hardware = small_config(**fields), Hardware(torch.device(device), arch, num_sms, arch)
    placement = Placement(config.expert_num, sum(ranks_per_node))
    return LayerSpec(config, hardware, placement, BF16, dtype, ranks_per_node=ranks_per_node)


def small_buffers(ranks_per_node=(2,), wire=None, **fields):
    kernel = Kernel.InterNodeV1 if len(ranks_per_node) > 1 else Kernel.IntraNode
    return Buffers(small_case(ranks_per_node, **fields), kernel, wire)


class Layer:
    """A factory's next layer, with random weights, beside its right answers."""

    def __init__(self, factory, format="bf16", weights=None):
        self.config, self.format = factory.config, format
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.weights = weights or random_weights(self.config, format)
        self.moe = factory.create(shard(self.weights, factory.local_experts))

    def batch(self, tokens):
        return random_batch(self.config, tokens, activation_dtype(self.format), seed=self.rank)

    def is_right(self, batch, out):
        return row_error(out, reference(self.config, self.weights, *batch)) < tolerance(self.format)

    def works(self, tokens=6):
        batch = self.batch(tokens)
        return self.is_right(batch, self.moe(*batch))


def hurry_the_watchdog(factory):
    """A short `timeout_s` from the start would also end ranks that are only slow to start."""
    factory._steps.watchdog._timeout_s = 0.3
