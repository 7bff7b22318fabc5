"""Our layer, dressed as the quantisation method of SGLang's `FusedMoE`.

SGLang's own method still creates the parameters, so SGLang reads and shards every checkpoint.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.moe.token_dispatcher import BaseDispatcher, StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import get_bool_env_var, is_cuda, is_hip
from torch import Tensor

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.hosts.common.experts import Experts
from rtp_llm_mori.hosts.common.hooks import override
from rtp_llm_mori.hosts.common.ranks import PLACING_OPTIONS, Ranks
from rtp_llm_mori.hosts.common.refusals import refuse
from rtp_llm_mori.hosts.common.weights import expert_parameters, unreadable, unreadable_integers
from rtp_llm_mori.utils.intmath import round_up

# Methods, or the schemes that Quark's and compressed-tensors' methods leave the work to.
_INTEGER_METHODS = ("CompressedTensorsWNA16MoE", "CompressedTensorsWNA16TritonMoE")
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
    "ModelOptFp8MoEMethod",
    "QuarkW8A8FP8MoE",
    "Mxfp4MoEMethod",
    "QuarkW4A4MXFp4MoE",
    *_INTEGER_METHODS,
)
# For the others, SGLang loads weights in another order, or leaves the top-k to the kernel.
_RUNNERS = ("triton", "aiter", "deep_gemm", "marlin")
_UNFUSE = "--disable-shared-experts-fusion"

Run = Callable[[Experts, Tensor, Tensor, Tensor], Tensor]


class PassThroughDispatcher(BaseDispatcher):
    """Our layer moves the tokens and takes global ids. SGLang's dispatcher makes them local, unless AITER is on."""

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> Any:
        return StandardDispatchOutput(hidden_states=hidden_states, hidden_states_scale=None, topk_output=topk_output)

    def combine(self, combine_input: Any) -> Tensor:
        return combine_input.hidden_states


@dataclass
class Call:
    """What lies between SGLang's arguments and the layer's."""

    run: Run
    scale: float  # the routed scale, where the model leaves it to the experts
    slot_of: Tensor | None  # for each id, and last for -1


class Overrides:
    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang's would shuffle and pad them."""

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        experts, call = layer.rtp_llm_mori, layer.rtp_llm_mori_call
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        weights, ids = routes.topk_weights, routes.topk_ids
        if not len(x):  # an idle rank's top-k has no columns for shared experts
            weights, ids = (it.new_empty(0, experts.config.moe_k) for it in (weights, ids))
        if call.scale != 1:
            weights = weights * call.scale
        if call.slot_of is not None:
            ids = call.slot_of[ids]
        padding = x.shape[1] - experts.config.hidden_size  # gpt-oss pads its tokens for AITER
        out = call.run(experts, x[:, : experts.config.hidden_size], weights, ids)
        return StandardCombineInput(hidden_states=F.pad(out, (0, padding)) if padding else out)


def adopt(layer: Any, options: MoeConfig, run: Run) -> Experts:
    """`layer` has its parameters, still unread."""
    is_sent, shared = get_moe_a2a_backend().is_mori(), layer.num_fused_shared_experts
    ranks = Ranks()
    if layer.moe_ep_size > 1:
        ranks = Ranks(get_parallel().moe_ep_group.cpu_group, 1 if is_sent else layer.moe_ep_size)
    reasons = [*_unsupported(layer), *unreadable(layer, layer.moe_tp_size > 1)]
    refuse([f"layer {layer.layer_id}: {why}" for why in reasons])

    host = layer.moe_runner_config
    is_gpt_oss = host.gemm1_alpha is not None
    interleaved = is_gpt_oss and host.gate_up_interleaved  # the flag is also set where gate rows come first
    config = options.replace(
        hidden_size=layer.hidden_size_unpadded,
        intermediate_size=_width(layer, interleaved),
        expert_num=layer.num_local_experts * layer.moe_ep_size,  # each rank's shared experts follow its routed ones
        moe_k=layer.top_k,
        activation="gpt_oss" if is_gpt_oss else "silu_then_clamp" if host.gemm1_clamp_limit else host.activation,
        swiglu_limit=host.gemm1_clamp_limit or host.swiglu_limit or 0,
        swiglu_alpha=host.gemm1_alpha or options.swiglu_alpha,
        activation_dtype=str(layer.params_dtype).removeprefix("torch."),
        weight_on_input=host.apply_router_weight_on_input,
        fp4_activations=_method_name(layer) == "QuarkW4A4MXFp4MoE",
        use_mori_ep=options.use_mori_ep or (is_sent and options.router == "auto"),
    )
    # Without an all-to-all, every rank runs its own copy of a shared expert on every token, for a share of its weight.
    is_copied = shared and ranks.copies > 1
    if is_copied and not ranks.stay_put(config):
        refuse(["fused shared experts cannot be sent without --moe-a2a-backend mori; add that, or " + _UNFUSE])
    if shared and any(getattr(config, name) for name in (*PLACING_OPTIONS, "save_load_file")):
        refuse(["fused shared experts cannot be counted or placed; add " + _UNFUSE])
    override(layer.quant_method, Overrides)
    # With an all-to-all the model applies the routed scale, and so it does on a CPU or under AITER.
    is_ours_to_scale = is_cuda() and not is_sent and not layer.should_fuse_routed_scaling_factor_in_topk
    scale = host.routed_scaling_factor if is_ours_to_scale else None
    layer.rtp_llm_mori_call = Call(run, scale or 1, _slots(layer) if is_copied else None)
    layer._derived_weight_cache_error = "Weights cannot be updated: rtp_llm_mori has repacked the experts."
    return Experts(config, ranks, layer.layer_id, interleaved)


def _method_name(layer: Any) -> str:
    return type(getattr(layer, "scheme", None) or layer.quant_method).__name__


def _width(layer: Any, interleaved: bool) -> int:
    """Padding is cut off where it is known to be empty. Most loaders deal out shards of the padded size."""
    width = layer.intermediate_size_per_partition
    if _method_name(layer) in _INTEGER_METHODS:
        return width
    padded = layer.w13_weight.shape[1] // (2 if layer.moe_runner_config.is_gated else 1)
    if layer.moe_tp_size > 1 and not interleaved:
        return padded
    return min(padded, round_up(width, MX_BLOCK_SIZE)) if layer.w13_weight.dtype == torch.uint8 else width


def _slots(layer: Any) -> Tensor:
    """SGLang numbers the shared experts after all routed ones."""
    held, device = layer.num_local_experts, next(iter(expert_parameters(layer).values())).device
    slots = torch.arange(layer.moe_ep_size * held, dtype=torch.int32, device=device).view(-1, held)
    routed, shared = slots.tensor_split([held - layer.num_fused_shared_experts], 1)
    return torch.cat([routed.flatten(), shared[layer.moe_ep_rank], slots.new_full((1,), -1)])


def _unsupported(layer: Any) -> Iterator[str]:
    host = layer.moe_runner_config
    if (name := _method_name(layer)) not in _METHODS:
        yield f"the experts are stored for SGLang's {name}, and the plugin reads {', '.join(_METHODS)}"
    elif name in _INTEGER_METHODS:
        yield from unreadable_integers(layer.scheme)
    elif name == "QuarkW4A4MXFp4MoE" and not layer.scheme.is_checkpoint_mxfp4_serialized:
        yield "SGLang would quantise the experts as it loads them; use a checkpoint that is already MXFP4"
    if layer.runner_backend is not None and layer.runner_backend.value not in _RUNNERS:
        yield f"SGLang would prepare the experts for {layer.runner_backend.value}; add --moe-runner-backend triton"
    if host.activation not in (("silu", "gelu") if host.is_gated else ("relu2",)):
        kind = host.activation if host.is_gated else f"{host.activation} without a gate"
        yield f"the activation is {kind}, and the plugin takes gated silu and gelu, and relu2 without a gate"
    if host.gemm1_beta not in (None, 1):
        yield f"gemm1_beta is {host.gemm1_beta}, and the plugin's gpt_oss activation adds 1"
    for switch in ("no_combine", "no_combine_rows"):
        if getattr(host, switch):
            yield f"the model sets {switch}, and the plugin returns the weighted sum of the experts' outputs"
    is_scaled = host.routed_scaling_factor not in (None, 1) and not get_moe_a2a_backend().is_mori()
    if is_scaled and is_hip() and not get_bool_env_var("SGLANG_USE_AITER"):
        yield "without AITER, SGLang's models disagree on who applies the routed scale; set SGLANG_USE_AITER=1"
