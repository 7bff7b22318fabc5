"""`MoeConfig`, which lives in C++."""

import os
from contextlib import suppress

from rtp_llm_mori._C import MoeConfig, Option

__all__ = [
    "EXECUTOR_NAMES",
    "FORMAT_NAMES",
    "ROUTER_NAMES",
    "RUNTIME_FIELDS",
    "SHAPE_FIELDS",
    "MoeConfig",
    "Option",
    "source_of",
]

SHAPE_FIELDS = ("hidden_size", "intermediate_size", "expert_num", "moe_k")
RUNTIME_FIELDS = tuple(option.name for option in MoeConfig.options() if option.env)
# Spelled out here, so that `--help` needs no torch. A test holds them against the real lists.
FORMAT_NAMES = (
    *("bf16", "fp16", "fp32", "mxfp4", "nvfp4", "fp8_block", "fp8_channel"),
    *(f"int4{group}{zeros}" for zeros in ("", "_zp") for group in ("", "_g64", "_g128")),
)
ROUTER_NAMES = ("local", "mori_intranode", "mori_internode", "mori_low_latency", "torch_distributed")
EXECUTOR_NAMES = ("aiter", "triton", "torch")


def source_of(config: MoeConfig, name: str) -> str:
    """What an error calls an option: its variable if that holds the value in force, or else its name."""
    (option,) = (option for option in MoeConfig.options() if option.name == name)
    with suppress(KeyError, ValueError):  # unset, or overruled and so never read
        if option.parse(os.environ[option.env], option.env) == getattr(config, name):
            return option.env
    return name
