"""Importing AITER, and telling whether this one can be used."""

import csv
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

CHECKED, CHECKED_COMMIT = "0.1.20", "e404860"  # the sources that our calls were held against
OLDEST = "0.1.16"  # earlier ones choose their kernels by other rules
KEYWORDS = ("expert_mask", "activation", "quant_type", "w1_scale", "w2_scale", "a1_scale", "num_local_tokens", "dtype")

_UNTAGGED = (0, 1, 0)  # what a build without git tags calls itself, at most
_NOT_THERE = {
    "aiter": "AITER is not installed.",
    "aiter.fused_moe": "The installed `aiter` is PyPI's asyncio library; replace it with ROCm's AITER.",
}


@dataclass(frozen=True)
class Aiter:
    """All that the executors use of it."""

    fused_moe: Callable[..., Tensor]
    shuffle_weight: Callable[..., Tensor]
    e8m0_shuffle: Callable[[Tensor], Tensor]
    silu: Any
    quant_types: Any
    has_flydsl: bool
    tuned_rows: tuple[dict[str, str], ...]  # its table of kernels by shape, or the user's if one is set


@cache
def why_unusable() -> str | None:
    """Why AITER cannot be used. Ask only about an AMD card: importing it compiles a module."""
    try:
        moe = import_module("aiter.fused_moe")
        version = import_module("aiter._version").__version__
        if _UNTAGGED < _release(version) < _release(OLDEST):
            return f"AITER {version} is too old; install {CHECKED}, or at least {OLDEST}."
        if missing := [name for name in KEYWORDS if name not in inspect.signature(moe.fused_moe).parameters]:
            return f"AITER {version} is incompatible: its fused_moe takes no {' or '.join(missing)}; install {CHECKED}."
        load()
    except Exception as error:  # its import runs a compiler and rocminfo, so anything may come of it
        if isinstance(error, ModuleNotFoundError) and error.name in _NOT_THERE:
            return _NOT_THERE[error.name]
        return f"AITER does not load ({type(error).__name__}: {error}); install {CHECKED}."
    if CHECKED_COMMIT not in version and not re.fullmatch(rf"{re.escape(CHECKED)}(\.post\d+)?(\+.*)?", version):
        _log.warning(f"AITER {version} is untested: our calls were held against {CHECKED}; run `rtp-llm-mori check`")
    return None


@cache
def load() -> Aiter:
    aiter, moe = import_module("aiter"), import_module("aiter.fused_moe")
    with open(moe.AITER_CONFIGS.AITER_CONFIG_FMOE_FILE, newline="", encoding="utf-8-sig") as table:
        rows = tuple(row for row in csv.DictReader(table, restval="") if row.get("_tag") != "flydsl_fallback")
    return Aiter(
        fused_moe=moe.fused_moe,
        shuffle_weight=import_module("aiter.ops.shuffle").shuffle_weight,
        e8m0_shuffle=import_module("aiter.utility.fp4_utils").e8m0_shuffle,
        silu=aiter.ActivationType.Silu,
        quant_types=aiter.QuantType,
        has_flydsl=moe.is_flydsl_available(),
        tuned_rows=rows,
    )


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else _UNTAGGED
