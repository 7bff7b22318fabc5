"""The activation between an expert's two matrices."""

import math
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.config import MoeConfig

GPT_OSS_LIMIT = 7.0
_FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "relu": F.relu}
ACTIVATION_KINDS = (*_FUNCTIONS, "gpt_oss", "silu_then_clamp", "situ", "relu2")


class Activation(NamedTuple):
    kind: str  # as `MoeConfig.activation` spells it
    limit: float  # infinite where nothing is clamped
    alpha: float  # read by gpt_oss alone
    soft_caps: tuple[float, float] = (0.0, 0.0)  # situ's, on gate and on up; 0 means none

    @classmethod
    def of(cls, config: MoeConfig) -> "Activation":
        kind = config.activation
        if kind == "silu_then_clamp" and not config.swiglu_limit:
            kind = "silu"  # which more executors run
        limit = config.swiglu_limit or (GPT_OSS_LIMIT if kind == "gpt_oss" else math.inf)
        soft_caps = (config.situ_beta, config.situ_linear_beta) if kind == "situ" else (0.0, 0.0)
        return cls(kind, limit, config.swiglu_alpha, soft_caps)

    @property
    def gated(self) -> bool:
        """Whether the first matrix stacks a gate and an up projection."""
        return self.kind != "relu2"

    def __call__(self, projected: Tensor) -> Tensor:
        if not self.gated:
            return projected.clamp(0, self.limit).square()
        gate, up = projected.chunk(2, -1)
        if self.kind == "silu_then_clamp":
            return F.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.kind == "gpt_oss":
            return (up + 1) * (gate * (gate * self.alpha).sigmoid())
        if self.kind == "situ":
            return _soft_cap(gate, self.soft_caps[0]) * gate.sigmoid() * _soft_cap(up, self.soft_caps[1])
        return _FUNCTIONS[self.kind](gate) * up  # type: ignore[operator]


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x
