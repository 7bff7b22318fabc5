"""Start a vLLM server whose experts this plugin runs.

The model and the flags that are not listed here go to `vllm serve` unchanged.
"""

from argparse import Namespace
from typing import NoReturn

from rtp_llm_mori.cli import engine

PASSES_FLAGS_ON = True
add_arguments = engine.add_arguments


def run(args: Namespace) -> NoReturn:
    engine.start(args, ["vllm.entrypoints.cli.main", "serve"], "vllm.general_plugins", "VLLM_PLUGINS")
