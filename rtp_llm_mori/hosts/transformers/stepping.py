"""Keeping ranks in step while each runs the host's `forward` and `generate` on its own prompts."""

from collections.abc import Collection
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from rtp_llm_mori import FusedMoeFactory


def step_each_forward(model: Any, experts_paths: Collection[str], factory: FusedMoeFactory) -> None:
    """The step spans the decoder, which sees every token, those of images included."""
    *_, decoder = (
        module
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and all(not name or path.startswith(f"{name}.") for path in experts_paths)
    )
    forward = decoder.forward

    @wraps(forward)
    def forward_in_step(*args: Any, **kwargs: Any) -> Any:
        # Compiled code may be replayed as a graph, so whoever calls it opens the step.
        if torch.compiler.is_compiling() or factory.in_step:
            return forward(*args, **kwargs)
        tokens = _prompt(args, kwargs)
        with factory.step(0 if tokens is None else tokens.shape[:2].numel()):
            return forward(*args, **kwargs)

    decoder.forward = forward_in_step


def drain_after_generate(model: Any, factory: FusedMoeFactory) -> None:
    """A rank that has finished, has no prompt or was refused its arguments still serves the others."""
    generate = model.generate

    @wraps(generate)
    def generate_then_drain(*args: Any, **kwargs: Any) -> Any:
        prompts = _prompt(args, kwargs)
        try:
            result = prompts if prompts is not None and not len(prompts) else generate(*args, **kwargs)
        except Exception:
            drain()
            raise
        drain()
        return result

    def drain() -> None:
        if factory.coordinator.size > 1 and not factory.coordinator.ended and not factory.in_step:
            factory.drain()

    model.generate = generate_then_drain
    if factory.coordinator.size > 1:
        # The host would compile for a static cache by itself, and replay graphs under other ranks' plans.
        model.generation_config.disable_compile = True


def _prompt(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    candidates = (*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds", "decoder_input_ids")))
    return next((given for given in candidates if isinstance(given, torch.Tensor)), None)
