"""Counts the tokens that this rank routes to each expert."""

import torch
from torch import Tensor

from rtp_llm_mori.factory import FusedMoeFactory


class ExpertLoad:
    """The counts stay on the device during a step, and a replayed graph adds to them too."""

    def __init__(self, factory: FusedMoeFactory, max_tokens: int, device: torch.device) -> None:
        self._counts = torch.zeros(factory.config.expert_num, dtype=torch.int64, device=device)
        self._is_real = self._counts.new_zeros(max_tokens, factory.config.moe_k)
        for layer in factory.layers:
            layer.register_forward_pre_hook(lambda _, inputs: self._add(inputs[2]))

    def expect(self, tokens: int) -> None:
        """The next batch's rows past this many are padding."""
        self._is_real[:tokens], self._is_real[tokens:] = 1, 0

    def take(self) -> list[int]:
        """The counts since the last call. This reads the device, so call it between steps."""
        counts = self._counts.tolist()
        self._counts.zero_()
        return counts

    def _add(self, ids: Tensor) -> None:
        is_real = self._is_real[: len(ids)]
        self._counts.index_add_(0, ids[: len(is_real)].flatten(), is_real.flatten())
