"""One step for each of the host's forward passes, be it the main model's or a draft model's."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from rtp_llm_mori import FusedMoe, FusedMoeFactory, PeerError


def holds_the_same_tokens(ranks: Any) -> bool:
    """Whether the host gives every rank one batch: `dp_size` is 1 and there is no context parallelism."""
    return bool(ranks.get_attn_tp_size() == ranks.world_size)


@dataclass
class Model:
    factory: FusedMoeFactory
    ranks: Any  # the host's `ParallelismConfig`
    layers: list[FusedMoe] = field(default_factory=list)


class Stepper:
    def __init__(self) -> None:
        self.models: list[Model] = []

    def add(self, model: Model, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`forward`, inside a step."""
        index, size, counts_known = len(self.models), model.ranks.world_size, holds_the_same_tokens(model.ranks)
        self.models.append(model)

        @wraps(forward)
        def forward_in_step(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            tokens = inputs.input_ids.shape[0]
            counts = [tokens] * size if counts_known else self._agree(index, tokens)[1]
            with model.factory.step(counts=counts):
                return forward(inputs, *args, **kwargs)

        return forward_in_step

    def finish(self) -> None:
        """Call once this rank's engine has stopped."""
        factories = dict.fromkeys(model.factory for model in self.models)
        # A tensor-parallel partner may be waiting in the host for this process to end, so it is never waited for.
        all_stopped = self.models[0].ranks.tp_size == 1 and self._serve_the_rest()
        for factory in factories:
            if all_stopped:
                factory.close()
            else:
                factory.coordinator.leave("its server is stopping")

    def _serve_the_rest(self) -> bool:
        """Ranks hear the signal to stop at different times. True if the last did so within `timeout_s`."""
        deadline = time.monotonic() + self.models[0].factory.config.timeout_s
        while time.monotonic() < deadline:
            model, counts = self._agree(None, 0)
            if model is None:
                return True
            with model.factory.step(counts=counts):
                model.factory.idle(model.layers)
        return False

    def _agree(self, index: int | None, tokens: int) -> tuple[Model | None, list[int]]:
        """The one exchange of a pass. It names the model, which a rank that has stopped cannot know."""
        indices, counts = zip(
            *self.models[0].factory.coordinator.exchange("a forward pass", (index, tokens)), strict=True
        )
        running = set(indices) - {None}
        if len(running) > 1:
            raise PeerError(f"ranks are out of step: they run models {list(indices)}, where 0 is the main model")
        return self.models[running.pop()] if running else None, list(counts)
