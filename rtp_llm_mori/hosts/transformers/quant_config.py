"""What a model's small files say of its quantisation, and from that the format of each layer's experts."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rtp_llm_mori.formats.int4_layouts import Int4Layout
from rtp_llm_mori.hosts.transformers.hub import CONFIG, SIDE_FILES, ModelFiles, config_sections
from rtp_llm_mori.hosts.transformers.quant_methods import METHODS
from rtp_llm_mori.hosts.transformers.quant_rules import PLAIN, Names, Rule, Scheme, Section, word
from rtp_llm_mori.utils.errors import describe

SECTION_KEYS = ("quantization_config", "compression_config")
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
# Checkpoints put their decoder under any of these, and not always the one that their section uses.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_NAMED = {"down": ["down_proj"], "up": ["up_proj", "gate_up_proj"], "gate": ["gate_proj", "gate_up_proj"]}
_NUMBERED = {"down": ["w2"], "up": ["w3"], "gate": ["w1"]}


@dataclass(frozen=True)
class QuantConfig:
    """No rules means unquantised. When weights are read, each tensor's own dtype has the last word."""

    rules: tuple[Rule, ...] = ()

    @classmethod
    def read(cls, files: ModelFiles) -> "QuantConfig":
        try:
            return cls.of(_section(files))
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise ValueError(f"{files.name} has a malformed quantization_config ({describe(error)})") from error

    @classmethod
    def of(cls, section: Section) -> "QuantConfig":
        if not section:
            return cls()
        if (method := _method(section)) not in METHODS:
            raise ValueError(
                f"the checkpoint's quant_method is {word(section, 'quant_method')!r}; use one in "
                f"{', '.join(METHODS)}, or unquantised"
            )
        excluded = (Rule(Names(section[key]), PLAIN) for key in _EXCLUSIONS if section.get(key))
        return cls((*excluded, *METHODS[method](section)))

    @cached_property
    def int4_layout(self) -> Int4Layout | None:
        layouts = {rule.scheme.int4_layout for rule in self.rules} - {None}
        if len(layouts) > 1:
            raise ValueError("the checkpoint mixes two layouts of INT4, such as int4 and uint4; use one that does not")
        return next(iter(layouts), None)

    @cached_property
    def group_sizes(self) -> list[int]:
        return sorted({rule.scheme.group_size for rule in self.rules} - {0})

    def experts_scheme(self, paths: Collection[str], gated: bool = True, numbered: bool = False) -> Scheme:
        """Of one layer's experts, given the names that their module may go by. Raises if they cannot be loaded.

        `numbered` says that the checkpoint calls their matrices w1, w2 and w3.
        """
        schemes = {
            projection: self._scheme(f"{path}{e}.{name}" for path in paths for e in (".0", "") for name in names)
            for projection, names in (_NUMBERED if numbered else _NAMED).items()
            if gated or projection != "gate"
        }
        if refusal := next((it.refusal for it in schemes.values() if it.refusal), None):
            raise ValueError(f"{min(paths)}: {refusal}")
        if len({it.weights for it in schemes.values()}) > 1:
            formats = ", ".join(f"{name} is {it.weights or 'unquantised'}" for name, it in schemes.items())
            raise ValueError(f"in {min(paths)}, {formats}; an expert's matrices must share one format")
        return schemes["down"]

    def check_dense(self, paths: Collection[str]) -> None:
        if (scheme := self._scheme(paths)).refusal and not scheme.suits_dense:
            raise ValueError(f"{min(paths)}: {scheme.refusal}")

    def _scheme(self, names: Iterable[str]) -> Scheme:
        spellings = set(names)
        tails = {found[0] for name in spellings if (found := re.search(r"\blayers\.\d.*", name))}
        spellings |= {prefix + tail for prefix in _PREFIXES for tail in tails}
        return next((rule.scheme for rule in self.rules if any(name in rule.names for name in spellings)), PLAIN)


def usual_scheme(schemes: Iterable[Scheme]) -> Scheme:
    """That of most layers."""
    return Counter(schemes).most_common(1)[0][0]


def _section(files: ModelFiles) -> Section:
    """From config.json, completed by the side file that some exporters write instead."""
    configs = config_sections(files.read_json(CONFIG))
    section: Any = next((it[key] for it in configs for key in SECTION_KEYS if it.get(key)), {})
    if not isinstance(section, dict):
        section = {"quant_method": section}
    for file, method in SIDE_FILES.items():
        # A checkpoint that was quantised again may still have the side file, or the FP8 section, of its source.
        if files.has(file) and (not section or _method(section) in (method, "fp8" if method == "modelopt" else method)):
            side = files.read_json(file)
            section = {"quant_method": method} | side.get("quantization", side) | section
            break
    if section and (dtype := next((it["expert_dtype"] for it in configs if it.get("expert_dtype")), None)):
        section = {"expert_dtype": dtype} | section
    return section


def _method(section: Section) -> str:
    method = word(section, "quant_method").replace("-", "_").removesuffix("_marlin")
    is_modelopts = "quant_algo" in section and word(section, "quant_algo") not in ("none", "mixed_precision")
    if method.startswith("modelopt") or (method == "fp8" and is_modelopts):
        return "modelopt"
    return "modelopt" if method == "none" and "quant_algo" in section else method
