"""Our layer, dressed as the quantisation method of vLLM's `RoutedExperts`.

vLLM's own method still creates the parameters, so vLLM reads and shards every checkpoint. Its runner still
routes, scales, runs the shared experts and adds up the tensor-parallel ranks' results.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group, get_tp_group

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.hosts.common.experts import Experts
from rtp_llm_mori.hosts.common.hooks import override
from rtp_llm_mori.hosts.common.ranks import Ranks
from rtp_llm_mori.hosts.common.refusals import refuse
from rtp_llm_mori.hosts.common.weights import unreadable, unreadable_integers
from rtp_llm_mori.utils.intmath import round_up

_MXFP4_METHODS = ("GptOssMxfp4MoEMethod", "Mxfp4MoEMethod", "QuarkOCP_MX_MoEMethod")
_INTEGER_METHOD = "CompressedTensorsWNA16MoEMethod"
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "QuarkW8A8Fp8MoEMethod",
    *_MXFP4_METHODS,
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "ModelOptNvFp4FusedMoE",
    _INTEGER_METHOD,
)
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu2",
    "swiglustep": "silu_then_clamp",
    "swigluoai": "gpt_oss",
    "swigluoai_uninterleave": "gpt_oss",
}
_STEP_LIMIT = 7


class Overrides:
    is_monolithic = mk_can_overlap_shared_experts = supports_eplb = False
    skip_forward_padding = has_unpadded_output = False
    supports_internal_mk = True  # or the runner would gather every data-parallel rank's tokens first
    topk_indices_dtype = torch.int32

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *_: object, **__: object) -> tuple[int, int]:
        """Nothing is padded for a kernel that never runs, but the loader deals MXFP4 out in whole blocks."""
        return hidden_size, round_up(width, MX_BLOCK_SIZE) if type(self).__name__ in _MXFP4_METHODS else width

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM's would shuffle and pad them."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: object, **__: object) -> Tensor:
        return layer.rtp_llm_mori(x, topk_weights, topk_ids)


def adopt_method(method: Any) -> Any:
    if (name := type(method).__name__) not in _METHODS:
        refuse([f"the experts are stored for vLLM's {name}, and the plugin reads {', '.join(_METHODS)}"])
    if name == "QuarkOCP_MX_MoEMethod" and method.weight_dtype != "mxfp4":
        refuse([f"the experts are {method.weight_dtype}, and of the MX formats the plugin runs only mxfp4"])
    if getattr(method, "csf_scales", False):
        refuse(["the experts' NVFP4 scales are compressed (CSF), and the plugin reads only plain ones"])
    if name == _INTEGER_METHOD:
        refuse([*unreadable_integers(method.weight_quant)])
    override(method, Overrides)
    return method


def describe(layer: Any, options: MoeConfig) -> Experts:
    """`layer` has its parameters, still unread."""
    moe = layer.moe_config
    refuse([f"{layer.layer_name}: {why}" for why in (*_unsupported(layer), *unreadable(layer, moe.tp_size > 1))])
    activation = moe.activation.value
    config = options.replace(
        hidden_size=moe.hidden_dim,
        intermediate_size=moe.intermediate_size_per_partition,
        expert_num=moe.num_experts,
        moe_k=moe.experts_per_token,
        activation=_ACTIVATIONS[activation],
        swiglu_limit=moe.swiglu_limit or (_STEP_LIMIT if activation == "swiglustep" else 0),
        activation_dtype=str(moe.in_dtype).removeprefix("torch."),
        weight_on_input=layer.apply_router_weight_on_input,
        fp4_activations=getattr(layer.quant_method, "input_dtype", None) == "mxfp4",
        fp8_activations=getattr(layer.quant_method, "input_dtype", None) == "fp8",
    )
    if activation == "swigluoai_uninterleave":
        config = config.replace(swiglu_alpha=moe.swiglu_alpha or 1.0)
    ranks = Ranks()
    if moe.use_ep:
        ranks = Ranks(get_ep_group().cpu_group, 1 if moe.is_sequence_parallel else get_tp_group().world_size)
    number = re.search(r"\.(\d+)\.", layer.layer_name)
    return Experts(config, ranks, int(number[1]) if number else None, interleaved=activation == "swigluoai")


def _unsupported(layer: Any) -> Iterator[str]:
    moe, activation = layer.moe_config, layer.moe_config.activation.value
    if activation not in _ACTIVATIONS:
        yield f"the activation is {activation}, and the plugin has {', '.join(_ACTIVATIONS)}"
    if activation == "swigluoai_uninterleave" and moe.swiglu_beta != 1:
        yield f"swiglu_beta is {moe.swiglu_beta}, and the plugin's gpt_oss activation adds 1"
    if layer.expert_map_manager.num_fused_shared_experts:
        yield "shared experts are fused with the routed ones; set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
    if type(layer).__name__ == "SubstitutedRoutedExperts":
        yield "the checkpoint asks for expert substitution, which the plugin lacks"
    if moe.ep_size * moe.tp_size != get_ep_group().world_size:
        yield f"the model spreads its experts over {moe.ep_size * moe.tp_size} ranks, and not over all"
