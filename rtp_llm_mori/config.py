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
    "is_balanced",
    "require_expert_parallelism",
    "source_of",
]

SHAPE_FIELDS = ("hidden_size", "intermediate_size", "expert_num", "moe_k")
_BALANCING_FIELDS = ("placement_file", "redundant_expert", "rebalance_steps")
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


def is_balanced(config: MoeConfig) -> bool:
    """Whether its experts may be out of order."""
    return any(getattr(config, name) for name in _BALANCING_FIELDS)


def require_expert_parallelism(config: MoeConfig, ep_size: int) -> None:
    """Refuse the balancing options that so few ranks cannot use."""
    if ep_size == 1 and (name := next((name for name in _BALANCING_FIELDS if getattr(config, name)), None)):
        raise ValueError(
            f"{source_of(config, name)} needs expert parallelism, and here one rank holds every expert; "
            "leave it out, or share the experts among several ranks"
        )
    if config.expert_num and config.redundant_expert > (most := config.expert_num * (ep_size - 1)):
        raise ValueError(
            f"{source_of(config, 'redundant_expert')} is {config.redundant_expert}; "
            f"with {most}, each of the {ep_size} ranks already holds every expert"
        )
