"""What a test server is started with, and the host's configuration objects for it."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from rtp_llm_mori import MoeConfig
from tests.reference import activation_dtype, random_weights

METHODS = {"mxfp4": "QuarkMXFP4", "fp8_block": "FP8_PER_BLOCK", "fp8_channel": "FP8_PER_CHANNEL_QUARK"}


def route(hidden, config):
    """The models' gate: a token's first columns are its scores."""
    scores, ids = hidden[:, : config.expert_num].float().topk(config.moe_k)
    return scores.sigmoid(), ids


@dataclass(frozen=True)
class Checkpoint:
    format: str = "bf16"
    method: str | None = None  # the format's own, unless given
    experts: int = 4
    width: int = 128
    depth: int = 2
    seed: int = 0
    extra_keys: tuple[str, ...] = ()
    uses_factory: bool = True
    has_shared_expert: bool = False

    @property
    def config(self):
        return MoeConfig(hidden_size=256, intermediate_size=self.width, expert_num=self.experts or 4, moe_k=2)

    @property
    def dtype(self):
        return activation_dtype(self.format)

    def layers(self):
        depth = self.depth if self.experts else 0
        return [random_weights(self.config, self.format, seed=10 * self.seed + index) for index in range(depth)]


@dataclass(frozen=True)
class Scenario:
    tp_size: int = 1
    dp_size: int = 1
    ep_size: int = 0
    checkpoints: tuple[Checkpoint, ...] = (Checkpoint(),)  # the main model, then a draft
    arch: str = "gfx950"
    context_parallel: bool = False
    enable_cuda_graph: bool = False
    enable_layer_micro_batch: int = 0
    enable_ffn_disaggregate: bool = False
    redundant_expert: int = 0
    eplb: bool = False
    phy2log_path: str = ""

    @property
    def world_size(self):
        return self.tp_size * self.dp_size

    @property
    def attention_tp_size(self):
        return 1 if self.context_parallel else self.tp_size

    def ranks(self, rank):
        ep_size, tp_size = self.ep_size or self.world_size, self.attention_tp_size
        return SimpleNamespace(
            tp_size=self.tp_size,
            dp_size=self.dp_size,
            ep_size=ep_size,
            world_size=self.world_size,
            local_world_size=self.world_size,
            local_rank=rank,
            dp_rank=rank // self.tp_size,
            ep_rank=rank % ep_size,
            get_attn_tp_size=lambda: tp_size,
            get_attn_tp_rank=lambda: rank % tp_size,
            get_ffn_tp_size=lambda: tp_size,
            prefill_cp_config=SimpleNamespace(is_enabled=lambda: self.context_parallel),
            ffn_disaggregate_config=SimpleNamespace(enable_ffn_disaggregate=self.enable_ffn_disaggregate),
        )

    def model_config(self, checkpoint):
        config, method = checkpoint.config, checkpoint.method or METHODS.get(checkpoint.format)
        return SimpleNamespace(
            ckpt_path="random",
            expert_num=checkpoint.experts,
            moe_k=config.moe_k,
            activation_type="SiGLU",
            moe_topk_group=1,
            moe_n_group=1,
            num_layers=checkpoint.depth + 1,
            moe_layer_index=list(range(1, checkpoint.depth + 1)),  # after a dense layer
            moe_style=2 if checkpoint.has_shared_expert else 1,
            hidden_size=config.hidden_size,
            inter_size=0,
            data_type="fp16" if checkpoint.dtype == torch.float16 else "bf16",
            compute_dtype=checkpoint.dtype,
            attn_config=SimpleNamespace(head_num=2),
            quant_config=method and SimpleNamespace(get_method=lambda: method),
            phy2log_path=self.phy2log_path,
            eplb_config=SimpleNamespace(
                redundant_expert=self.redundant_expert,
                enable_eplb=lambda: self.eplb,
                phy_exp_num=lambda experts: experts + self.redundant_expert,
            ),
        )
