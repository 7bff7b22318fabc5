"""Evenly spread routing for benchmarks, by RTP-LLM's formula."""

import torch
from torch import Tensor, nn

from rtp_llm_mori._C import fake_balance_period
from rtp_llm_mori.spec.rows import ID_DTYPES


class FakeBalanceExpert(nn.Module):
    """Overwrites [T, moe_k] routes in place. Every weight becomes 1, so a model's output is meaningless.

    It can be captured in a graph once it has run on that device, or has been moved there.
    """

    period: Tensor

    def __init__(self, expert_num: int, moe_k: int, dp_rank: int, dp_size: int, ep_size: int) -> None:
        super().__init__()
        self.moe_k = moe_k
        period = torch.tensor(fake_balance_period(expert_num, dp_rank, dp_size, ep_size), dtype=torch.int32)
        self.register_buffer("period", period, persistent=False)

    def forward(self, topk_ids: Tensor, topk_weights: Tensor) -> None:
        if topk_ids.shape[1:] != (self.moe_k,) or topk_weights.shape != topk_ids.shape:
            raise ValueError(
                f"topk_ids has shape {list(topk_ids.shape)} and topk_weights {list(topk_weights.shape)}; "
                f"both must be [tokens, {self.moe_k}]"
            )
        if topk_ids.dtype not in ID_DTYPES or not topk_weights.is_floating_point():
            raise ValueError(
                f"topk_ids is {topk_ids.dtype} and topk_weights {topk_weights.dtype}; "
                "pass int32 or int64 ids first, then floating-point weights"
            )
        self.period = self.period.to(topk_ids.device)
        slots = topk_ids.numel()
        topk_ids.copy_(self.period.repeat(slots // len(self.period) + 1)[:slots].view(topk_ids.shape))
        topk_weights.fill_(1)
