"""A small engine: DeepSeek-style MoE blocks with random weights, whose routed experts are spread over the ranks.

Run it with `torchrun --nproc-per-node 2 examples/engine.py`. It uses GPUs if there is one for each rank.
"""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rtp_llm_mori import ExpertWeights, FusedMoeFactory, MoeConfig

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LAYERS = 256, 128, 16, 4, 2
GROUPS, TOP_GROUPS, ROUTED_SCALE = 4, 2, 2.5
DTYPE = torch.bfloat16

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Gate(nn.Module):
    """The top-k within the best groups of experts. The bias steers the choice, and not the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.bias = nn.Parameter(torch.randn(EXPERTS) / 20)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.logits(x.float()).sigmoid()
        groups = (scores + self.bias).unflatten(1, (GROUPS, -1))
        worst = groups.topk(2).values.sum(2).topk(GROUPS - TOP_GROUPS, largest=False).indices
        ids = groups.masked_fill(F.one_hot(worst, GROUPS).any(1)[..., None], -torch.inf).flatten(1).topk(TOP_K).indices
        return ROUTED_SCALE * F.normalize(scores.gather(1, ids), p=1), ids


class Block(nn.Module):
    """Every rank has the gate and the shared expert, and runs them on its own tokens."""

    def __init__(self, routed: Experts) -> None:
        super().__init__()
        self.gate, self.routed = Gate(), routed
        self.shared_gate_up = nn.Linear(HIDDEN, 2 * INTERMEDIATE, bias=False, dtype=DTYPE)
        self.shared_down = nn.Linear(INTERMEDIATE, HIDDEN, bias=False, dtype=DTYPE)

    def forward(self, residual: Tensor) -> Tensor:
        x = F.rms_norm(residual, [HIDDEN])
        gate, up = self.shared_gate_up(x).chunk(2, 1)
        return residual + self.routed(x, *self.gate(x)) + self.shared_down(F.silu(gate) * up)


def load_model(create: Callable[[ExpertWeights], Experts], experts: list[int], device: torch.device) -> nn.Module:
    """A seed stands for the checkpoint. A real loader would read only `experts`."""
    torch.manual_seed(0)
    blocks = []
    for _ in range(LAYERS):
        gate_up = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5
        down = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5
        blocks.append(Block(create(ExpertWeights(gate_up[experts].to(device, DTYPE), down[experts].to(device, DTYPE)))))
    return nn.Sequential(*blocks).to(device)


@torch.inference_mode()
def serve(batches: list[Tensor], device: torch.device) -> list[Tensor]:
    """Every rank calls this, each with any number of batches of any length."""
    config = MoeConfig.from_env(hidden_size=HIDDEN, intermediate_size=INTERMEDIATE, expert_num=EXPERTS, moe_k=TOP_K)
    outputs = []
    with FusedMoeFactory(config) as factory:
        model = load_model(factory.create, factory.local_experts, device)
        factory.warmup()
        for batch in batches:
            with factory.step(len(batch)):
                outputs.append(model(batch))
        factory.drain()  # ranks that have more batches still need this rank's experts
    return outputs


def main() -> None:
    dist.init_process_group("gloo")
    rank, has_gpus = dist.get_rank(), torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    tokens = partial(torch.randn, dtype=DTYPE, device=device)
    outputs = serve([tokens(count, HIDDEN) for count in [40 + rank] + [1] * (1 + 2 * rank)], device)
    print(f"rank {rank} ran batches of {[len(output) for output in outputs]} tokens\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
