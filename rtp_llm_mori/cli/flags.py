"""The command-line flags of `MoeConfig`'s options."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

from rtp_llm_mori.config import EXECUTOR_NAMES, FORMAT_NAMES, ROUTER_NAMES, RUNTIME_FIELDS, MoeConfig, Option

# These serve a whole model or falsify its results, so the tools that build one random layer leave them off.
NOT_FOR_BENCH = ("fake_balance_expert", "rebalance_steps", "save_load_file")
NOT_FOR_TOOLS = (*NOT_FOR_BENCH, "placement_file", "redundant_expert")
# Other packages may add to these, so they are shown and not enforced.
_OPEN_CHOICES = {"router": ("auto", *ROUTER_NAMES, "..."), "executor": ("auto", *EXECUTOR_NAMES, "...")}


def spellings(name: str) -> list[str]:
    """A flag as RTP-LLM spells it, and with dashes."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_flags(parser: ArgumentParser, names: Iterable[str] = RUNTIME_FIELDS) -> None:
    options = {option.name: option for option in MoeConfig.options()}
    for option in map(options.__getitem__, names):
        is_switch = isinstance(option.default, bool)
        notes = [f"{label}: {value}" for label, value in (("default", option.default), ("env", option.env)) if value]
        parser.add_argument(
            *spellings(option.name),
            type=partial(_parse, option),
            nargs="?" if is_switch else None,
            const=True if is_switch else None,
            metavar="BOOL" if is_switch else "|".join(_OPEN_CHOICES.get(option.name, option.choices)) or None,
            help=f"{option.help} ({', '.join(notes)})" if notes else option.help,
        )


def add_format_flag(parser: ArgumentParser, about: str) -> None:
    parser.add_argument("--format", nargs="+", type=str.lower, choices=FORMAT_NAMES, help=about)


def given_fields(args: Namespace) -> dict[str, Any]:
    """The fields that flags set, as keywords for `MoeConfig.from_env`."""
    values = {option.name: getattr(args, option.name, None) for option in MoeConfig.options()}
    return {name: value for name, value in values.items() if value is not None}


def left_off(names: Container[str]) -> dict[str, Any]:
    """These options at their defaults, as keywords that keep their variables from being read."""
    return {option.name: option.default for option in MoeConfig.options() if option.name in names}


def _parse(option: Option, text: str) -> object:
    try:
        return option.parse(text, "the value")
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
