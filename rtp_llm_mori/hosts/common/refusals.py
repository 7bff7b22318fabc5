"""How a plugin says what it cannot serve."""

from collections.abc import Callable
from typing import Any, NoReturn

REPACKED = "the plugin keeps the experts in a layout and a place of its own"
OWN_BALANCER = "the plugin has placement_file, redundant_expert and rebalance_steps for that (docs/balancing.md)"
VARIES = "the plugin's rounding depends on the size of the batch"
AS_STORED = "the plugin needs weights as checkpoints store them"
# The engines' other loaders bring weights that have already been rewritten for a kernel.
CHECKPOINT_LOADERS = (
    "auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt", "runai_streamer",
    "safetensors",
)  # fmt: skip


def refuse(reasons: list[str]) -> None:
    """Raise with every reason at once."""
    if reasons:
        raise ValueError("\n  ".join(["rtp_llm_mori cannot serve this configuration:", *reasons]))


def refuse_call(stock: Callable[..., Any], *_: object, **__: object) -> NoReturn:
    raise ValueError(f"{stock.__name__} cannot reach the experts, which rtp_llm_mori has repacked; restart without it")
