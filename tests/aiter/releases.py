"""How AITER's releases differ, and which kernels they choose for a shape that is not in their tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

FP4 = torch.float4_e2m1fn_x2


@dataclass(frozen=True)
class Release:
    version: str
    steerable: bool  # it has `_fused_moe_impl`
    choice_keywords: tuple[str, ...]  # of `get_2stage_cfgs`, besides those that all take
    takes_output: bool = False
    strips_a_slot: bool = True
    biases_with_silu: bool = True


_SINCE_0_1_20 = ("has_stage2_bias", "opus_weights_shuffled")
_LATER = ("has_stage1_bias", "swiglu_limit", "gate_up_interleave", "has_num_local_tokens")
RELEASES = {
    "0.1.17": Release("0.1.17.dev79+g2570b35f9", False, ()),  # RTP-LLM's
    "0.1.20": Release("0.1.20.post1", True, _SINCE_0_1_20),
    "0.1.29": Release("0.1.29", True, _SINCE_0_1_20 + _LATER, True, strips_a_slot=False, biases_with_silu=False),
}


@dataclass
class Metadata:
    stage1: Callable | None
    ksplit: int = 0
    has_bias: bool = False
    stage2_has_bias: bool = False
    flat: int = 0
    output_aux: bool = False
    full_impl: Callable | None = None
    tuned_for: int = 0  # the double's own, so that tests can tell choices apart


def kernels(family, name="", xbf16=False, **fields):
    def launch():
        raise NotImplementedError

    launch.__name__ = family
    return Metadata(partial(launch, kernelName=name, xbf16=xbf16), **fields)


flydsl, ck_tile, ck = (
    partial(kernels, family) for family in ("_flydsl_stage1_wrapper", "cktile_moe_stage1", "ck_moe_stage1")
)
one_stage, assembly = partial(kernels, "fused_moe_1stage"), partial(kernels, "asm_stage1")


def untuned(release, tokens, top_k, experts, quant_type, token_dtype, is_swiglu, interleaved):
    splits = 2 * (tokens * top_k <= experts)
    if quant_type == "per_1x128":
        return one_stage() if tokens > 32 else ck(ksplit=splits)
    if quant_type != "per_1x32":
        return one_stage() if quant_type == "per_Token" and tokens > 16 else ck()
    if is_swiglu and interleaved:
        return ck_tile(ksplit=splits, has_bias=True, stage2_has_bias=True)
    if token_dtype == torch.bfloat16:
        return ck_tile(ksplit=splits) if splits else ck()  # the latter has no such instance
    name = (
        "flydsl_moe1_afp4_wfp4_bf16_t32x128x256" if token_dtype == FP4 else "flydsl_moe1_afp8_wfp4_bf16_t32x128x256_gui"
    )
    biases = is_swiglu or release.biases_with_silu
    return flydsl(name, ksplit=-1, has_bias=biases, stage2_has_bias=biases)
