"""How long a model's context is, and where its position scaling changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def max_positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def longrope_threshold(model: Any) -> int | None:
    """Once one sequence of a batch is longer than this, Transformers rescales the positions of all of them."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [it for it in (rope, *rope.values()) if isinstance(it, dict)]
    switching = [it for it in by_layer_type if it.get("rope_type") == "longrope" or "long_mscale" in it]
    return min((it["original_max_position_embeddings"] for it in switching), default=None)


def always_scale_long(model: Any) -> None:
    """Use longrope's long factors at every length, so that neither a batch nor a cached prefix decides."""
    for module in model.modules():
        if hasattr(module, "rope_type"):
            module.forward = partial(_beside_last_position, module.forward, (max_positions(model) or 1) - 1)


def _beside_last_position(
    rotary: Callable, last: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    result = rotary(x, torch.nn.functional.pad(position_ids, (0, 1), value=last), *args, **kwargs)
    return result[..., :-1, :] if isinstance(result, Tensor) else tuple(part[..., :-1, :] for part in result)
