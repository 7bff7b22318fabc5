"""A real model's logits over all ranks, held against those from one rank."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rtp_llm_mori.hosts.transformers import from_pretrained
from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.measure.reference import error_limit, row_errors
from rtp_llm_mori.measure.verify import Finding
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy
from rtp_llm_mori.tools.check.outcome import Outcome, from_all_ranks
from rtp_llm_mori.utils.errors import describe

CAPACITY = 32  # unless the options give one
PROMPT_LENGTHS = (70, 32, 45, 17)  # by rank; the first takes three rounds
DRIFT, LOOSEST = 4, 0.7  # rounding adds up from layer to layer, and a broken model is off by about 1

Routes = dict[int, list[Tensor]]  # each layer's top-k weights and ids


class RankOutput(NamedTuple):
    prompt: Tensor
    routes: Routes
    logits: Tensor


@dataclass(frozen=True)
class ShardedRun:
    """What is kept of the model once it has run on all ranks."""

    name: str
    options: dict[str, Any]
    layers: list[tuple[LayerSpec, Strategy]]
    outputs: list[RankOutput]  # by rank
    first_rank: Any  # as a process group

    @classmethod
    def of(cls, name: str, options: dict[str, Any], device: torch.device) -> "ShardedRun":
        """Collective."""
        quiet_libraries(show_progress=dist.get_rank() == 0)
        options, rank = {"max_tokens_per_rank": CAPACITY} | options, dist.get_rank()
        model = from_pretrained(name, device=device, **options)
        with model.moe_factory as factory:
            factory.warmup()
            shape, words = (1, PROMPT_LENGTHS[rank % len(PROMPT_LENGTHS)]), model.get_input_embeddings().num_embeddings
            # The end of a vocabulary holds special and untrained tokens.
            prompt = torch.randint(words // 2, shape, generator=torch.Generator().manual_seed(rank))
            routes: Routes = {}
            output = RankOutput(prompt, routes, _logits(model, prompt, routes))
        layers = [(layer.case, layer.strategy) for layer in factory.layers]
        return cls(name, options, layers, from_all_ranks(output), dist.new_group([0]))

    def against_one_rank(self) -> Outcome:
        """For rank 0 alone. The executor stays the same, since the trials have checked it."""
        case, strategy = max(self.layers, key=lambda layer: error_limit(*layer))
        limit = min(DRIFT * error_limit(case, strategy), LOOSEST)
        options: dict[str, Any] = self.options | {"use_mori_ep": False, "router": "auto", "wire_format": "none"}
        try:
            model = from_pretrained(self.name, device=case.hardware.device, group=self.first_rank, **options)
        except (ValueError, torch.OutOfMemoryError) as error:
            advice = "the model must load on one device to be compared; give its shape by flags instead"
            return Outcome.of(case, strategy, [Finding(math.inf, limit, f"{advice} ({describe(error)})")])
        with model.moe_factory:
            errors = [
                row_errors(logits, _logits(model, prompt, routes)).mean().item()
                for prompt, routes, logits in self.outputs
            ]
        far = f"logits are {{:.3g}} from one rank's (limit {limit:g})"
        findings = [Finding(error, limit, far.format(error) if error > limit else None) for error in errors]
        return Outcome.of(case, strategy, findings)


@torch.inference_mode()
def _logits(model: Any, prompt: Tensor, routes: Routes) -> Tensor:
    """Fills `routes` if it is empty, and else follows it: rounding tips close choices of expert, which is no fault."""

    def route(layer: FusedMoe, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, *chosen = given
        return x, *(part.to(x.device) for part in routes.setdefault(layer.index, [part.cpu() for part in chosen]))

    with ExitStack() as hooks:
        for layer in model.moe_factory.layers:
            hooks.enter_context(layer.register_forward_pre_hook(route))
        logits = model(prompt.to(model.device), use_cache=False).logits[0].float()
    # A constant added to a token's logits means nothing, and would hide errors.
    return (logits - logits.mean(1, keepdim=True)).cpu()
