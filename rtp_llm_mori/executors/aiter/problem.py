"""A layer in AITER's terms."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from rtp_llm_mori.executors.aiter.library import load
from rtp_llm_mori.spec.activation import Activation

FP4 = torch.float4_e2m1fn_x2
ADDRESSABLE = 2**31  # AITER's kernels index with 32 bits
MOST_ROWS = (
    32768  # its tables end here, and FlyDSL would go on compiling a kernel for each multiple of its largest grid
)


@dataclass(frozen=True)
class Problem:
    hidden: int  # padded, like `inner`
    inner: int
    top_k: int
    quant_type: str  # a member of `aiter.QuantType`
    weight_dtype: torch.dtype
    token_dtype: torch.dtype  # in which tokens are multiplied
    activation: Activation
    has_bias: bool

    @property
    def interleaved(self) -> bool:
        """MXFP4 kernels for wider tokens read gate and up in turns, 16 rows of each."""
        return self.weight_dtype == FP4 != self.token_dtype

    @property
    def has_plain_gate(self) -> bool:
        return self.activation.kind == "silu" and self.activation.limit == math.inf

    @property
    def rows_per_call(self) -> int:
        """So many that a 16-bit buffer with a row for each slot can be addressed."""
        row_bytes = 2 * (self.top_k + 1) * max(self.hidden, 2 * self.inner)
        return min(MOST_ROWS, 1 << ((ADDRESSABLE - 1) // row_bytes).bit_length() - 1)

    def call_options(self) -> dict[str, Any]:
        """The arguments of `fused_moe` that are not tensors."""
        if not load().steerable:
            return self._enums() | {"dtype": torch.bfloat16}
        # Left to itself it would round MXFP4's tokens, or not, by how many there are.
        numbers = {name: member.value for name, member in self._enums().items()}
        return numbers | self._gate() | {"dtype": torch.bfloat16, "_q_dtype_a": self.token_dtype}

    def kernels(self, tokens: int, experts: int) -> Any:
        """What AITER would run for that many tokens, asked as its `fused_moe` asks."""
        aiter, enums = load(), self._enums()
        shape = (tokens, self.hidden, self.inner, experts, self.top_k + aiter.spare_slots)
        kind = (torch.bfloat16, self.token_dtype, self.weight_dtype, enums["quant_type"], True, enums["activation"])
        facts = self._gate() | {
            "doweight_stage1": False,
            "hidden_pad": 0,  # some kernels that are told of padding leave it unwritten, and others then read it
            "intermediate_pad": 0,
            "is_ep": True,
            "has_stage1_bias": self.has_bias,
            "has_stage2_bias": self.has_bias,
            "opus_weights_shuffled": True,
            "gate_up_interleave": self.interleaved or None,
            "has_num_local_tokens": True,
        }
        return aiter.choose_kernels(
            *shape, *kind, **{name: facts[name] for name in facts if name in aiter.choice_keywords}
        )

    def _enums(self) -> dict[str, Any]:
        aiter = load()
        activation = aiter.activations.Swiglu if self.activation.kind == "gpt_oss" else aiter.activations.Silu
        return {"activation": activation, "quant_type": getattr(aiter.quant_types, self.quant_type)}

    def _gate(self) -> dict[str, Any]:
        limit = None if self.has_plain_gate else self.activation.limit
        return {"gate_mode": "interleave" if self.interleaved else "separated", "swiglu_limit": limit}
