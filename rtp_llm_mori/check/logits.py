"""A real model's logits over all ranks, held against those from one rank."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import rtp_llm_mori
from rtp_llm_mori.case import Case
from rtp_llm_mori.check.outcome import Finding, Outcome, error_limit, from_all_ranks
from rtp_llm_mori.peers import describe
from rtp_llm_mori.reference import row_errors
from rtp_llm_mori.strategy import Strategy

CAPACITY = 32  # unless the options give one
PROMPT_LENGTHS = (70, 32, 45, 17)  # by rank; the first takes three rounds
DRIFT = 4  # over a layer's limit: errors add up from layer to layer, and flip a few choices of expert


@dataclass(frozen=True)
class ShardedRun:
    """What is kept of the model once it has run on all ranks."""

    name: str
    options: dict[str, Any]
    layers: list[tuple[Case, Strategy]]
    answers: list[tuple[Tensor, Tensor]]  # each rank's prompt and logits
    first_rank: Any  # as a process group

    @classmethod
    def of(cls, name: str, options: dict[str, Any], device: torch.device) -> "ShardedRun":
        """Collective."""
        options, rank = {"max_tokens_per_rank": CAPACITY} | options, dist.get_rank()
        model = rtp_llm_mori.from_pretrained(name, device=device, **options)
        with model.moe_factory as factory:
            factory.warmup()
            shape, words = (1, PROMPT_LENGTHS[rank % len(PROMPT_LENGTHS)]), model.get_input_embeddings().num_embeddings
            prompt = torch.randint(words // 2, shape, generator=torch.Generator().manual_seed(rank))
            logits = _logits(model, prompt)
        layers = [(layer.case, layer.strategy) for layer in factory.layers]
        return cls(name, options, layers, from_all_ranks((prompt, logits)), dist.new_group([0]))

    def against_one_rank(self) -> Outcome:
        """For rank 0 alone. The executor stays the same, since the trials have checked it."""
        limit, (case, strategy) = max(((error_limit(*layer), layer) for layer in self.layers), key=lambda each: each[0])
        limit = min(DRIFT * limit, 0.5)
        options: dict[str, Any] = self.options | {"use_mori_ep": False, "router": "auto", "wire_format": "none"}
        try:
            model = rtp_llm_mori.from_pretrained(
                self.name, device=case.hardware.device, group=self.first_rank, **options
            )
        except (ValueError, torch.OutOfMemoryError) as error:
            advice = "the model must load on one device to be compared; give its shape by flags instead"
            return Outcome.of(case, strategy, [Finding(math.inf, f"{advice} ({describe(error)})")], limit)
        with model.moe_factory:
            errors = [float(row_errors(logits, _logits(model, prompt)).mean()) for prompt, logits in self.answers]
        findings = [Finding(error, f"logits are {error:.3g} from one rank's (limit {limit:g})") for error in errors]
        return Outcome.of(case, strategy, findings, limit)


@torch.inference_mode()
def _logits(model: Any, prompt: Tensor) -> Tensor:
    """Centred, because a constant added to a token's logits means nothing and would hide errors."""
    logits = model(prompt.to(model.device), use_cache=False).logits[0].float()
    return (logits - logits.mean(1, keepdim=True)).cpu()
