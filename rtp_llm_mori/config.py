"""`MoeConfig`, which lives in C++."""

from rtp_llm_mori._C import MoeConfig, Option

__all__ = ["RUNTIME_FIELDS", "SHAPE_FIELDS", "MoeConfig", "Option"]

SHAPE_FIELDS = ("hidden_size", "intermediate_size", "expert_num", "moe_k")
RUNTIME_FIELDS = tuple(option.name for option in MoeConfig.options() if option.env)
