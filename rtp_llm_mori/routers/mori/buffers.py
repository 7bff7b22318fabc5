"""How one MoRI op is configured, and how much of the heap it takes."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.tag import TAG_WORDS
from rtp_llm_mori.utils.intmath import cdiv, round_up

MIB = 1 << 20
WAVE = 64  # threads in a warp
_QUEUE_PAIRS = 2  # to each peer on another node, as SGLang and Primus-Turbo set it


class Kernel(Enum):
    """As MoRI names them. InterNodeV1LL and AsyncLL are left out, since they mishandle an empty slot."""

    IntraNode = auto()
    IntraNodeLL = auto()
    InterNodeV1 = auto()


@dataclass(frozen=True)
class Buffers:
    case: LayerSpec
    kernel: Kernel
    wire: Quantization | None

    @property
    def nodes(self) -> int:
        return len(self.case.ranks_per_node)

    @property
    def capacity(self) -> int:
        """InterNodeV1 hands out slots a warp at a time, and would overrun a partial last one."""
        tokens = self.case.config.max_tokens_per_rank
        return round_up(tokens, WAVE) if self.nodes > 1 else tokens

    @property
    def token_dtype(self) -> torch.dtype:
        """Of a token as an executor gets it."""
        if self.wire is None:
            return self.case.dtype
        return torch.uint8 if self.wire is Quantization.MXFP4 else self.case.fp8_dtype

    @property
    def dispatch_dtype(self) -> torch.dtype:
        """Dispatch only copies, so any dtype of the right size that MoRI has a kernel for will do."""
        if self.wire:
            return self.case.fp8_dtype
        return torch.bfloat16 if self.case.dtype == torch.float16 else self.case.dtype

    @property
    def combine_dtype(self) -> torch.dtype:
        return self.case.sum_dtype

    @property
    def width(self) -> int:
        """Of a token as it is dispatched."""
        return self.case.config.hidden_size // (2 if self.wire is Quantization.MXFP4 else 1)

    @property
    def scale_count(self) -> int:
        return self.wire.scales_per_row(self.case.config.hidden_size) if self.wire else 0

    @property
    def label_words(self) -> int:
        """The int32 words that travel beside a token: its tag, and then its scales."""
        return TAG_WORDS + (cdiv(self.scale_count * self.wire.scale_dtype.itemsize, 4) if self.wire else 0)

    @property
    def heap_bytes(self) -> int:
        """What EpDispatchCombineHandle allocates, in whole MiB."""
        config, placement, tokens = self.case.config, self.case.placement, self.capacity
        rows = placement.ep_size * tokens
        token, scale = config.hidden_size * self.combine_dtype.itemsize, 4 * self.label_words
        packet = token + 8 * config.moe_k + 4 + scale
        each_row = packet + token + 20 * config.moe_k + 2 * scale + 4 * placement.most_per_rank + 8
        staging = (3 * self.nodes + 1) * tokens * packet if self.nodes > 1 else 0
        # The extra MiB covers signal buffers and alignment.
        return (cdiv(rows * each_row + tokens * token + staging, MIB) + 1) * MIB

    @property
    def private_bytes(self) -> int:
        """Outside the heap: MoRI's five slot maps, the rows copied out of it, and results across nodes."""
        case = self.case
        element = case.dtype.itemsize + self.combine_dtype.itemsize * (self.nodes > 1)
        each_row = 20 * case.placement.most_per_rank + 8 * case.config.moe_k + element * case.config.hidden_size
        return case.placement.ep_size * self.capacity * each_row

    def op_config(self) -> Any:
        import mori.ops

        config, placement, ranks_here = self.case.config, self.case.placement, self.case.ranks_per_node[0]
        return mori.ops.EpDispatchCombineConfig(
            data_type=self.dispatch_dtype,
            rank=placement.rank,
            world_size=placement.ep_size,
            hidden_dim=config.hidden_size,
            scale_dim=self.label_words,
            scale_type_size=4,
            max_token_type_size=self.combine_dtype.itemsize,
            max_num_inp_token_per_rank=self.capacity,
            num_experts_per_rank=placement.most_per_rank,
            num_experts_per_token=config.moe_k,
            kernel_type=getattr(mori.ops.EpDispatchCombineKernelType, self.kernel.name),
            # IntraNode ignores this, yet aborts unless it is a power of two that divides the ranks.
            gpu_per_node=ranks_here & -ranks_here,
            num_qp_per_pe=_QUEUE_PAIRS if self.nodes > 1 else 1,
        )
