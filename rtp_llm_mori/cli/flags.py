"""The command-line flags of `MoeConfig`'s options."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from functools import partial
from typing import Any

from rtp_llm_mori.config import RUNTIME_FIELDS, MoeConfig, Option


def spellings(name: str) -> list[str]:
    """A flag as RTP-LLM spells it, and with dashes."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_flags(parser: ArgumentParser, names: Iterable[str] = RUNTIME_FIELDS) -> None:
    options = {option.name: option for option in MoeConfig.options()}
    for option in map(options.__getitem__, names):
        is_switch = isinstance(option.default, bool)
        notes = [f"default: {option.default}"] * bool(option.default) + [f"env: {option.env}"] * bool(option.env)
        parser.add_argument(
            *spellings(option.name),
            type=partial(_parse, option),
            nargs="?" if is_switch else None,
            const=True if is_switch else None,
            metavar="BOOL" if is_switch else "|".join(option.choices) or None,
            help=f"{option.help} ({', '.join(notes)})" if notes else option.help,
        )


def given_fields(args: Namespace) -> dict[str, Any]:
    """The fields that flags set, as keywords for `MoeConfig.from_env`."""
    values = {option.name: getattr(args, option.name, None) for option in MoeConfig.options()}
    return {name: value for name, value in values.items() if value is not None}


def _parse(option: Option, text: str) -> object:
    try:
        return option.parse(text, "the value")
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
