"""What exporters' sections have in common: rules that give layers, by name, a scheme."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import translate
from itertools import combinations
from typing import Any, NamedTuple

from rtp_llm_mori.formats import Format
from rtp_llm_mori.formats.int4_layouts import Int4Layout

Section = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantised."""

    weights: Format | None = None  # None if they are not
    activations: str | None = None  # "fp8" or "mxfp4", where it was made for those
    int4_layout: Int4Layout | None = None
    group_size: int = 0  # INT4's, as stored
    refusal: str | None = None  # raised only if a layer that runs has this scheme
    suits_dense: bool = False  # the refusal is for experts alone

    @classmethod
    def of(cls, parse: Callable[..., "Scheme"], *entry: Any) -> "Scheme":
        try:
            return parse(*entry)
        except ValueError as error:
            return cls(refusal=str(error))


PLAIN = Scheme()
MXFP8 = Scheme(refusal="the checkpoint's experts are MXFP8, which only dense layers can be", suits_dense=True)


class Names:
    """Layers' names, globs, and regular expressions after "re:". A module's name covers all that it holds."""

    def __init__(self, patterns: Iterable[str] | str) -> None:
        self._exact: set[str] = set()
        self._expressions = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if pattern.startswith("re:"):
                self._expressions.append(re.compile(pattern.removeprefix("re:")))
            elif "*" in pattern:
                self._expressions.append(re.compile(f"{translate(pattern)}|{translate(f'{pattern}.*')}"))
            else:
                self._exact.add(pattern.removesuffix(".weight").strip("."))

    def __contains__(self, name: str) -> bool:
        words = name.split(".")
        runs = (".".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2))
        return not self._exact.isdisjoint(runs) or any(expression.match(name) for expression in self._expressions)


class Rule(NamedTuple):
    """Of a section's rules, the first that names a layer holds."""

    names: Names
    scheme: Scheme


ALL_LAYERS = Names("*")
ROUTED_EXPERTS = Names(r"re:.*\.(experts|moe)\.")


def word(section: Section, key: str, default: str | None = None) -> str:
    return str(section.get(key) or default).lower()


def require(section: Section, key: str, *known: str) -> str:
    """The first known value is the default."""
    if (value := word(section, key, known[0])) not in known:
        raise ValueError(f"the checkpoint's {key} is {section[key]!r}; only {' or '.join(known)} can be loaded")
    return value
