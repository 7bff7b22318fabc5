"""Importing AITER, and finding what this release offers."""

import inspect
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

_log = logging.getLogger(__name__)

OLDEST, RECOMMENDED, NEWEST = "0.1.16", "0.1.20", "0.1.29"  # docs/rocm.md names the sources that were read
KEYWORDS = ("expert_mask", "activation", "quant_type", "w1_scale", "w2_scale", "a1_scale", "num_local_tokens", "dtype")
# What the function behind `fused_moe` takes besides, if it can be told which kernels to run. vLLM tells it so too.
STEERING = ("_metadata_transform", "_q_dtype_a", "gate_mode", "bias1", "bias2", "swiglu_limit")

_UNTAGGED = (0, 1, 0)  # what a build without git tags calls itself, at most
_NOT_THERE = {
    "aiter": "AITER is not installed.",
    "aiter.fused_moe": "The installed `aiter` is PyPI's asyncio library; replace it with ROCm's AITER.",
    "flydsl": "AITER needs FlyDSL; run `pip install -r requirements.txt` in its checkout.",
}


@dataclass(frozen=True)
class Aiter:
    """All that the executors use of it."""

    fused_moe: Callable[..., Tensor]
    choose_kernels: Callable[..., Any]
    choice_keywords: frozenset[str]  # those that `choose_kernels` takes
    shuffle: Any  # the module
    activations: Any
    quant_types: Any
    steerable: bool  # `fused_moe` takes `STEERING`, and its enums as integers
    takes_output: bool
    spare_slots: int  # given a mask, it chooses kernels for this many slots fewer than it gets


@cache
def why_unusable() -> str | None:
    """Why AITER cannot be used. Ask only about an AMD card: importing it compiles a module."""
    advice = f"install {RECOMMENDED}, as docs/rocm.md shows"
    try:
        moe = import_module("aiter.fused_moe")
        version = import_module("aiter._version").__version__
        if _UNTAGGED < _release(version) < _release(OLDEST):
            return f"AITER {version} is too old; {advice}."
        if missing := [name for name in KEYWORDS if name not in _keywords(moe.fused_moe)]:
            return f"AITER {version} is incompatible: its fused_moe takes no {' or '.join(missing)}; {advice}."
        load()
    except Exception as error:  # its import runs a compiler and rocminfo, so anything may come of it
        if isinstance(error, ModuleNotFoundError) and error.name in _NOT_THERE:
            return _NOT_THERE[error.name]
        return f"AITER does not load ({type(error).__name__}: {error}); {advice}."
    if not _release(RECOMMENDED) <= _release(version) <= _release(NEWEST):
        _log.warning(f"AITER {version} is outside {RECOMMENDED} to {NEWEST}, which we follow; run `rtp-llm-mori check`")
    return None


@cache
def load() -> Aiter:
    aiter, moe = import_module("aiter"), import_module("aiter.fused_moe")
    behind = getattr(moe, "_fused_moe_impl", moe.fused_moe)
    steerable = _keywords(behind) >= {*KEYWORDS, *STEERING}
    fused_moe = behind if steerable else moe.fused_moe
    return Aiter(
        fused_moe=fused_moe,
        choose_kernels=moe.get_2stage_cfgs,
        choice_keywords=_keywords(moe.get_2stage_cfgs),
        shuffle=import_module("aiter.ops.shuffle"),
        activations=aiter.ActivationType,
        quant_types=aiter.QuantType,
        steerable=steerable,
        takes_output="output" in _keywords(fused_moe),
        # No signature shows this. A wrong guess costs only speed, since kernels are vetted for the slots that we pass.
        spare_slots=int("topk -= int(is_ep" in inspect.getsource(moe.get_2stage_cfgs)),
    )


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else _UNTAGGED
