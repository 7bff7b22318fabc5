"""Ranks that hold the same tokens, as a tensor-parallel host's do."""

from collections.abc import Callable

import torch
from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.utils.intmath import cdiv

Gather = Callable[[Tensor], Tensor]  # each member's [n, H] -> all of them, [tp_size * n, H]


class TpGroup:
    """Each member sends one slice of the tokens, so that no work is repeated, and all get every result."""

    def __init__(self, coordinator: Coordinator, size: int, device: torch.device, gather: Gather | None) -> None:
        self._coordinator, self._size, self._rank = coordinator, size, coordinator.rank % size
        first = coordinator.rank - self._rank
        self._gather = gather or coordinator.connect(device, range(first, first + size)).all_gather

    def share_out(self, run: Callable[[Rows, Tensor], None], plan: Plan, tokens: Rows) -> Tensor:
        count, hidden = tokens.x.shape
        share = cdiv(count, self._size)
        mine = Rows(*(part[self._rank * share :][:share] for part in (tokens.x, tokens.weights, tokens.ids)))
        # Sized by the plan and filled with NaN, for the sake of the peers of a rank that refused its input.
        out = tokens.x.new_full((plan.tokens_per_rank, hidden), torch.nan)
        run(mine, out[: len(mine.x)])
        if not plan.rounds:
            return out
        with self._coordinator.translate_errors("gathering a tensor-parallel group's results"):
            slices = self._gather(out).unflatten(0, (self._size, -1))
        return slices[:, :share].flatten(0, 1)[:count]
