"""What the `vllm` and `sglang` commands share: our flags become variables, and the engine takes over."""

import os
import sys
from argparse import Action, ArgumentParser, Namespace
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, NoReturn

from rtp_llm_mori.cli.flags import add_flags, given_fields, spellings
from rtp_llm_mori.config import RUNTIME_FIELDS, MoeConfig
from rtp_llm_mori.hosts.common.switch import ENTRY_POINT, variables_for

_SWITCHES = {it.name: it for it in MoeConfig.options() if it.env and isinstance(it.default, bool)}


class _Switch(Action):
    """The word after a switch is its value, or else the engine's: `--use_mori_ep MODEL`."""

    def __call__(self, parser: ArgumentParser, args: Namespace, word: Any, flag: str | None = None) -> None:
        try:
            setattr(args, self.dest, _SWITCHES[self.dest].parse(word, self.dest))
        except ValueError:
            if f"{flag}={word}" in sys.argv:
                parser.error(f"{flag} is {word!r}, which is not a boolean")
            setattr(args, self.dest, True)
            args.leading = [*args.leading, word]


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(leading=[])
    for name, option in _SWITCHES.items():
        about = f"{option.help} (env: {option.env})"
        parser.add_argument(*spellings(name), action=_Switch, nargs="?", const="1", metavar="BOOL", help=about)
    add_flags(parser, [name for name in RUNTIME_FIELDS if name not in _SWITCHES])


def start(args: Namespace, server: list[str], group: str, allow_list: str) -> NoReturn:
    """`python -m *server` replaces this process, so it gets the signals and gives the exit status.

    The engine loads the plugins of the entry point `group`, or only those that the variable `allow_list` names.
    """
    variables = variables_for(MoeConfig.from_env(**given_fields(args)))
    if not find_spec(engine := server[0].partition(".")[0]):
        raise ImportError(f"{engine} is not installed for {sys.executable}; install this plugin beside it")
    if ENTRY_POINT not in entry_points(group=group).names:
        raise ImportError(f"{engine} would not find this plugin; install it with pip for {sys.executable}")
    if allowed := os.environ.get(allow_list):
        variables[allow_list] = f"{allowed},{ENTRY_POINT}"
    elif allowed is not None:
        variables[allow_list] = ENTRY_POINT
    os.execve(sys.executable, [sys.executable, "-m", *server, *args.leading, *args.rest], os.environ | variables)
