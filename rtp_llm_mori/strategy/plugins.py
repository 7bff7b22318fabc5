"""Routers and executors that other packages add through entry points."""

import logging
from collections.abc import Collection
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from inspect import isabstract
from typing import Any, NamedTuple

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.utils.errors import describe

_log = logging.getLogger(__name__)
_BASES = {"router": Router, "executor": Executor}


class Plugins(NamedTuple):
    loaded: tuple[Any, ...]
    failures: tuple[str, ...]  # a sentence for each of the others


@cache
def plugins(kind: str) -> Plugins:
    """Of the kind "router" or "executor". One that does not load is logged and left out."""
    loaded, failures = [], []
    for entry in sorted(entry_points(group=f"rtp_llm_mori.{kind}s"), key=lambda entry: entry.name):
        try:
            loaded.append(_load(entry, _BASES[kind]))
        except (Exception, SystemExit) as error:
            package = entry.dist.name if entry.dist else "its package"
            failures.append(
                f"the {kind} plugin {entry.name!r} ({entry.value}) does not load: {describe(error)}; "
                f"repair or uninstall {package}"
            )
            _log.warning(failures[-1])
    return Plugins(tuple(loaded), tuple(failures))


def _load(entry: EntryPoint, base: type) -> Any:
    part: Any = entry.load()
    if not (isinstance(part, type) and issubclass(part, base)):
        raise TypeError(f"it is not a subclass of rtp_llm_mori.{base.__name__}")
    if isabstract(part):
        raise TypeError(f"it does not define {', '.join(sorted(vars(part)['__abstractmethods__']))}")
    if not isinstance(getattr(part, "name", None), str):
        raise TypeError("it has no `name`")
    for listing in ("formats", "activations"):
        if not isinstance(getattr(part, listing, ()), Collection):
            raise TypeError(f"its `{listing}` is not a tuple")
    if (option := getattr(part, "asked_for_by", None)) and not isinstance(getattr(MoeConfig(), option, None), bool):
        raise TypeError(f"its asked_for_by is {option!r}, which is not a boolean option")
    return part
