"""Start an SGLang server whose experts this plugin runs.

Flags that are not listed here go to `sglang.launch_server` unchanged.
"""

from argparse import Namespace
from typing import NoReturn

from rtp_llm_mori.cli import engine

PASSES_FLAGS_ON = True
add_arguments = engine.add_arguments


def run(args: Namespace) -> NoReturn:
    engine.start(args, ["sglang.launch_server"], "sglang.srt.plugins", "SGLANG_PLUGINS")
