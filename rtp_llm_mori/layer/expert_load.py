"""Counts the tokens that this rank routes to each expert."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class ExpertLoad:
    """The counts stay on the device during a step, and a replayed graph adds to them too."""

    def __init__(
        self, layers: Iterable[nn.Module], expert_num: int, moe_k: int, max_tokens: int, device: torch.device
    ) -> None:
        self._counts = torch.zeros(expert_num, dtype=torch.int64, device=device)
        self._is_real = self._counts.new_zeros(max_tokens, moe_k)
        for layer in layers:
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
