"""How an engine spreads a layer over its ranks, and the factory that suits that."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from rtp_llm_mori import ALONE, FusedMoeFactory, MoeConfig
from rtp_llm_mori.config import source_of

PLACING_OPTIONS = ("placement_file", "redundant_expert", "rebalance_steps")


@dataclass(frozen=True)
class Ranks:
    """The engine adds up the results of ranks that hold the same tokens, so each returns only its part."""

    group: dist.ProcessGroup | None = None  # on the CPU; None where this rank has every expert, or a shard of each
    copies: int = 1  # consecutive ranks of the group that hold the same tokens

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def slices(self, config: MoeConfig) -> int:
        """Copies that send their tokens send one slice each."""
        return 1 if self.stay_put(config) else self.copies

    def stay_put(self, config: MoeConfig) -> bool:
        """Whether the tokens are already wherever they are needed. A float16 part could overflow on its own."""
        return self.copies == self.size > 1 and not is_asked_to_send(config) and config.activation_dtype != "float16"

    def factory(self, config: MoeConfig) -> FusedMoeFactory:
        config = config.replace(partial_sums=self.stay_put(config))
        if self.group:
            dist.barrier(self.group)  # reading weights may take one rank far longer than `timeout_s`
        elif dist.is_initialized() and dist.get_rank():
            config = config.replace(save_load_file="")  # each rank counts the same, and one writes
        return FusedMoeFactory(config, self.group or ALONE)


def is_asked_to_send(options: MoeConfig) -> bool:
    """Even where every rank already has every token."""
    return options.use_mori_ep or options.router not in ("auto", "local")


def need_expert_parallelism(options: MoeConfig, flag: str) -> Iterator[str]:
    """What cannot be honoured where every rank has a shard of every expert."""
    for name in ("use_mori_ep", *PLACING_OPTIONS):
        if getattr(options, name):
            yield f"{source_of(options, name)} is set, and every rank has a shard of every expert; add {flag}"


def for_draft(config: MoeConfig) -> MoeConfig:
    """For a draft model with a factory of its own: the user's files describe the main model."""
    return config.replace(placement_file="", save_load_file="", redundant_expert=0, rebalance_steps=0)
