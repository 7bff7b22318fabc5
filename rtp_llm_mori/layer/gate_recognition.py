"""Finding the rule of a host's gate from what it does."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.layer.plain_gate import best_experts, scores_of, weights_of
from rtp_llm_mori.spec.gate_rule import GateRule

Gate = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]  # [T, width] -> logits, weights and ids
_TOKENS = 256
_SPREADS = (0.25, 1.0, 2.0, 6.0)  # of a token's logits: small ones show a bias, and large ones a cap


class Sample(NamedTuple):
    """What a gate did, on the CPU."""

    logits: Tensor
    weights: Tensor
    ids: Tensor


@torch.no_grad()
def sample_of(gate: Gate, width: int, dtype: torch.dtype, device: torch.device | str) -> Sample | None:
    """None if it is no top-k of its logits, or if they are all alike and so can show nothing."""
    inputs = torch.randn(_TOKENS, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    logits = gate(inputs.to(device, dtype, copy=True))[0]
    if not 0 < (spread := float((logits - logits[:1]).float().std())) < torch.inf:
        return None
    inputs *= inputs.new_tensor(_SPREADS).repeat(_TOKENS // len(_SPREADS))[:, None] * 2**0.5 / spread
    logits, weights, ids = (part.cpu() for part in gate(inputs.to(device, dtype)))
    if logits.dim() != 2 or ids.dim() != 2 or len(ids) != _TOKENS or weights.shape != ids.shape:
        return None
    if ids.is_floating_point() or not weights.is_floating_point() or ids.min() < 0 or ids.max() >= logits.shape[1]:
        return None
    return Sample(logits, weights, ids.long())


def best_fit(sample: Sample, rules: Iterable[GateRule], bias: Tensor | None) -> tuple[GateRule, Tensor | None] | None:
    """Of the rules that explain every token, with the bias or without, the first that needs the fewest ties to."""
    fits = [
        (ties, rule, each)
        for rule in rules
        if not rule.refusal() and _gives_the_weights(sample, rule)
        for each in ([None] if bias is None else [bias, None])
        if (ties := _ties_needed(sample, rule, each)) is not None
    ]
    return min(fits, key=lambda fit: fit[0])[1:] if fits else None


def _rounding(*tensors: Tensor) -> float:
    """The relative error of a gate that computes in the narrowest of their dtypes."""
    return max(2e-5, *(2 * torch.finfo(tensor.dtype).eps for tensor in tensors))


def _gives_the_weights(sample: Sample, rule: GateRule) -> bool:
    ours = weights_of(rule, scores_of(rule, sample.logits), sample.ids)
    rounding = _rounding(sample.logits, sample.weights)
    return torch.allclose(sample.weights.float(), ours, rtol=rounding, atol=rounding / 100)


def _ties_needed(sample: Sample, rule: GateRule, bias: Tensor | None) -> int | None:
    """How many tokens get other experts by this rule; None unless rounding can explain each."""
    scores, theirs = scores_of(rule, sample.logits), sample.ids.sort().values
    merits = scores if bias is None else scores + bias.detach().cpu()
    slack = _rounding(sample.logits) * (scores + merits.abs()).gather(1, theirs) + 1e-30
    # Favouring their experts by that much also favours their groups, whose best are among them.
    ours, favoured = (best_experts(rule, it).sort().values for it in (merits, merits.scatter_add(1, theirs, slack)))
    differ = (ours != theirs).any(1)
    return None if (differ & (favoured != theirs).any(1)).any() else int(differ.sum())
