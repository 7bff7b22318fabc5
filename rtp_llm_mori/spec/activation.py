"""The activation between an expert's two matrices."""

import math
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.config import MoeConfig

GPT_OSS_LIMIT = 7.0
_FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "relu": F.relu}
_GATED = (*_FUNCTIONS, "gpt_oss")


class Activation(NamedTuple):
    kind: str  # as `MoeConfig.activation` spells it
    limit: float  # infinite where nothing is clamped
    alpha: float  # read by gpt_oss alone

    @classmethod
    def of(cls, config: MoeConfig) -> "Activation":
        usual_limit = GPT_OSS_LIMIT if config.activation == "gpt_oss" else math.inf
        return cls(config.activation, config.swiglu_limit or usual_limit, config.swiglu_alpha)

    @property
    def gated(self) -> bool:
        """Whether the first matrix stacks a gate and an up projection."""
        return self.kind in _GATED

    def __call__(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.kind == "gpt_oss":
            return (up + 1) * (gate * (gate * self.alpha).sigmoid())
        return _FUNCTIONS[self.kind](gate) * up  # type: ignore[operator]
