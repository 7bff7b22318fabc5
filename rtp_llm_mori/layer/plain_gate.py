"""`kernels/topk.py` in plain torch, in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.spec.gate_rule import GateRule


def scores_of(rule: GateRule, logits: Tensor) -> Tensor:
    if rule.scoring == "softmax":
        return logits.float().softmax(1)
    return logits.float().sigmoid() if rule.scoring == "sigmoid" else F.softplus(logits.float()).sqrt()


def best_experts(rule: GateRule, merits: Tensor) -> Tensor:
    """Each row's `moe_k` largest within its kept groups, the largest first."""
    if rule.groups > 1:
        grouped = merits.unflatten(1, (rule.groups, -1))
        kept = grouped.topk(rule.group_best).values.sum(2).topk(rule.kept_groups).indices
        barred = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, kept, False)
        merits = grouped.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
    return merits.topk(rule.moe_k).indices


def weights_of(rule: GateRule, scores: Tensor, ids: Tensor) -> Tensor:
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * rule.scale


def plain_gate(rule: GateRule, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = scores_of(rule, logits)
    # Where scores round to the same number, the logits still tell which is larger.
    by_logits = bias is None and rule.group_best == 1
    ids = best_experts(rule, logits if by_logits else scores if bias is None else scores + bias)
    return weights_of(rule, scores, ids), ids.int()
