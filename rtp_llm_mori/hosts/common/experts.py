"""An engine's expert modules, from their construction to each forward pass."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rtp_llm_mori import FusedMoe, FusedMoeFactory, MoeConfig, agree_on_checkpoint, check_placement
from rtp_llm_mori.hosts.common.ranks import Ranks, for_draft
from rtp_llm_mori.hosts.common.weights import take_weights
from rtp_llm_mori.utils.intmath import cdiv

_EXPERT_WEIGHT = re.compile(r"\bw13_\w+$|\bexperts\.(\d+\.|gate_up|down)")
_GATE = re.compile(r"\b(gate|router)(\.layer)?\.weight$")


@dataclass
class Experts:
    """What the plugin notes on a module, as its `rtp_llm_mori`. Not being a module, it hides ours from the engine."""

    config: MoeConfig
    ranks: Ranks
    number: int | None  # of the model's layer
    interleaved: bool
    moe: FusedMoe = field(init=False)

    def __post_init__(self) -> None:
        self._slices = self.ranks.slices(self.config)
        self._slice = self.ranks.rank % self._slices

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self._slices == 1:
            return self.moe(x, weights, ids)
        # The engine's own all-reduce joins the slices, so they need no all-gather.
        share = cdiv(len(x), self._slices)
        start, stop = (min(len(x), share * edge) for edge in (self._slice, self._slice + 1))
        return F.pad(self.moe(x[start:stop], weights[start:stop], ids[start:stop]), (0, 0, start, len(x) - stop))


class Batch(NamedTuple):
    counts: list[int]  # of each rank's tokens
    real_tokens: int | None = None  # this rank's, where the rest are padding

    def sliced(self, slices: int, rank: int) -> "Batch":
        """Once each run of `slices` ranks has dealt out the tokens that all of them held."""
        counts = [cdiv(count, slices) for count in self.counts]
        before = rank % slices * counts[rank]
        return Batch(counts, self.real_tokens and max(self.real_tokens - before, 0))


class Factories:
    """Those of one rank. Layers of one shape share one, a draft model's too, since passes never overlap."""

    def __init__(self) -> None:
        self._factories: dict[tuple[str, Ranks], FusedMoeFactory] = {}
        self._is_checked = False

    def __bool__(self) -> bool:
        return bool(self._factories)

    @property
    def in_step(self) -> bool:
        return any(factory.in_step for factory in self._factories.values())

    def expect(self, module: nn.Module, experts: Experts) -> None:
        """Call as the engine constructs `module`, so that a wrong placement is found before weights are read."""
        if not self._is_checked:
            check_placement(experts.config, experts.ranks.size)
            self._is_checked = True
        module.rtp_llm_mori = experts  # type: ignore[assignment]

    def build(self, model: nn.Module) -> None:
        """Replace the weights that `model` has just read by our layers, ready to run. Later models are drafts."""
        used, is_draft = set(), bool(self)
        for module in model.modules():
            experts = getattr(module, "rtp_llm_mori", None)
            if experts is None or hasattr(experts, "moe"):  # a draft may share a layer with the main model
                continue
            config, number = experts.config, experts.number
            factory = self._factory(config.replace(swiglu_limit=0), experts.ranks, is_draft)
            if is_draft and number is not None and number < config.layer_num:
                number += config.layer_num
            weights = take_weights(module, config, experts.interleaved)
            experts.moe = factory.create(weights, number, swiglu_limit=config.swiglu_limit)
            used.add(factory)
        check_attached(model)
        gates = {name: weight.data for name, weight in model.named_parameters() if _GATE.search(name)}
        for factory in filter(used.__contains__, self._factories.values()):
            whole = {name: gate for name, gate in gates.items() if len(gate) == factory.config.expert_num}
            agree_on_checkpoint(factory.coordinator, replicated=whole)  # another kind of gate may be sharded
            factory.warmup()
        torch.cuda.empty_cache()  # an engine gives its KV cache what the driver calls free

    @contextmanager
    def step(self, batch_of: Callable[[Ranks], Batch], warmup: bool = False) -> Iterator[None]:
        """Around a whole forward pass, or the replay of one."""
        with ExitStack() as steps:
            for (_, ranks), factory in self._factories.items():
                if not factory.in_step:
                    counts, real_tokens = batch_of(ranks).sliced(ranks.slices(factory.config), ranks.rank)
                    steps.enter_context(factory.step(counts=counts, real_tokens=real_tokens, warmup=warmup))
            yield

    def leave(self) -> None:
        """An engine stops its ranks one by one, so none waits for another."""
        for factory in self._factories.values():
            factory.coordinator.leave("its server is stopping")
        self._factories.clear()

    def _factory(self, config: MoeConfig, ranks: Ranks, is_draft: bool) -> FusedMoeFactory:
        key = (repr(config), ranks)
        if key not in self._factories:
            self._factories[key] = ranks.factory(for_draft(config) if is_draft else config)
        return self._factories[key]


def for_model(options: MoeConfig, model_config: Any) -> MoeConfig:
    """`model_config` is Transformers', of the main model's text part."""
    groups = getattr(model_config, "n_group", None) or 1
    return options.replace(layer_num=model_config.num_hidden_layers, expert_group_num=groups)


def check_attached(model: nn.Module) -> None:
    if left := [name for name, weight in model.named_parameters() if weight.numel() and _EXPERT_WEIGHT.search(name)]:
        raise ValueError(
            f"rtp_llm_mori could not attach to every MoE layer: {type(model).__name__} keeps {left[0]} and "
            f"{len(left) - 1} more expert tensors where the plugin does not reach; start it without the plugin"
        )
