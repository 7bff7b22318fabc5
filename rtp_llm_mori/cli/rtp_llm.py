"""Start an RTP-LLM server whose experts this plugin runs.

Flags that are not listed here go to RTP-LLM unchanged, as does the environment.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from typing import NoReturn

from rtp_llm_mori.cli.flags import add_flags, given_fields
from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.hosts.rtp_llm import BACKEND
from rtp_llm_mori.hosts.rtp_llm.options import TAKEN_OVER, server_environment

PASSES_FLAGS_ON = True
_SERVER = "rtp_llm_mori.hosts.rtp_llm.server"


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser)


def run(args: Namespace) -> NoReturn:
    """The server replaces this process, so it gets the signals and gives the exit status."""
    options = MoeConfig.from_env(**given_fields(args))
    for flag in (word.partition("=")[0] for word in args.rest):
        # The host would expand an abbreviation, to a switch of its own that has to stay off.
        if meant := [name for name in TAKEN_OVER if len(flag) > 2 and f"--{name}".startswith(flag)]:
            raise ValueError(f"{flag} is abbreviated; write --{meant[0]}")
    if not find_spec("rtp_llm"):
        raise ImportError(f"RTP-LLM is not installed for {sys.executable}; install this plugin beside it")
    if not find_spec(BACKEND):
        raise ImportError(f"this RTP-LLM has no {BACKEND} to attach to; see docs/rtp-llm.md for the versions")
    os.execve(sys.executable, [sys.executable, "-m", _SERVER, *args.rest], server_environment(options))
