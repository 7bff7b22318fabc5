"""Ranks that hold the same tokens, as a tensor-parallel host's do."""

from collections.abc import Callable

import torch
from torch import Tensor

from rtp_llm_mori.peers import Peers
from rtp_llm_mori.plan import Plan
from rtp_llm_mori.rows import Rows

Gather = Callable[[Tensor], Tensor]  # each member's [n, H] -> all of them, [tp_size * n, H]


class TpGroup:
    """Each member sends one slice of the tokens, so that no work is repeated, and all get every result."""

    def __init__(self, peers: Peers, size: int, device: torch.device, gather: Gather | None) -> None:
        self._peers, self._size, self._rank = peers, size, peers.rank % size
        first = peers.rank - self._rank
        self._gather = gather or peers.connect(device, range(first, first + size)).all_gather

    def share_out(self, run: Callable[[Rows, Tensor], None], plan: Plan, tokens: Rows) -> Tensor:
        count, hidden = tokens.x.shape
        share = -(-count // self._size)
        mine = Rows(*(part[self._rank * share :][:share] for part in (tokens.x, tokens.weights, tokens.ids)))
        # Sized by the plan and filled with NaN, for the sake of the peers of a rank that refused its input.
        out = tokens.x.new_full((plan.tokens_per_rank, hidden), torch.nan)
        run(mine, out[: len(mine.x)])
        if not plan.rounds:
            return out
        with self._peers.talking("gathering a tensor-parallel group's results"):
            slices = self._gather(out).unflatten(0, (self._size, -1))
        return slices[:, :share].flatten(0, 1)[:count]
