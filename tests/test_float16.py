"""An answer that fits float16 is not lost on the way to it."""

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import ExpertWeights, FusedMoeFactory
from tests.ranks import run_ranks
from tests.reference import shard
from tests.rigs import every_rig

# Each expert's `down`, the routing weights, and the answer. An expert gives 8192 times its `down`.
CASES = [((4, -3.9375), (2.5, 2.5), 1280), ((16, 0), (0.1, 0.9), 13107.2)]


def parts_that_overflow(rig):
    device, size = rig.start(), dist.get_world_size()
    modes = [{}, {"tp_size": size}, *[{"partial_sums": True}] * ("use_mori_ep" not in rig.options)]
    for fields in modes:
        config = rig.config(
            hidden_size=32, intermediate_size=32, expert_num=2, moe_k=2, max_tokens_per_rank=4, **fields
        )
        with FusedMoeFactory(config) as factory:
            for downs, weights, answer in CASES:
                gate_up, down = torch.zeros(2, 64, 32), torch.tensor(downs).view(2, 1, 1).expand(2, 32, 32)
                gate_up[:, :, 0] = 16
                moe = factory.create(shard(ExpertWeights(gate_up.half(), down.half()), factory.local_experts, device))
                batch = torch.eye(1, 32).half(), torch.tensor([weights]), torch.tensor([[0, 1]])
                out = moe(*(part.to(device) for part in batch)).cpu()
                if config.partial_sums:
                    dist.all_reduce(out)
                assert out[0].tolist() == pytest.approx([answer] * 32, rel=1e-3)


@every_rig(sizes=(1, 2), slow=True)
def test_neither_an_expert_nor_a_ranks_share_overflows(rig, size):
    if "fp16" not in rig.formats:
        pytest.skip("it runs no float16")
    run_ranks(size, parts_that_overflow, rig)
