"""What each pairing of weights and activations adds to the body."""

import torch

from rtp_llm_mori.executors.aiter.base import RocmExperts
from rtp_llm_mori.executors.aiter.problem import FP4
from rtp_llm_mori.formats import BF16, FP8_BLOCK, FP8_CHANNEL, MXFP4, Quantization
from rtp_llm_mori.spec.layer_spec import LayerSpec


class RocmExpertsBf16(RocmExperts):
    formats = (BF16,)
    quant_type = "No"
    inner_multiple = 128
    operands = (torch.bfloat16, torch.bfloat16)


class RocmExpertsFp8PerChannel(RocmExperts):
    formats = (FP8_CHANNEL,)
    quant_type = "per_Token"
    inner_multiple = 256
    rounding = Quantization.FP8_TOKEN


class RocmExpertsFp8PerBlock(RocmExperts):
    formats = (FP8_BLOCK,)
    quant_type = "per_1x128"
    inner_multiple = 128
    rounding = Quantization.FP8_BLOCK


class _RocmExpertsMxfp4(RocmExperts):
    formats = (MXFP4,)
    architectures = ("gfx950",)
    quant_type = "per_1x32"
    inner_multiple = 256  # otherwise CK-Tile reads the wrong scales


class RocmExpertsFp4PerGroup(_RocmExpertsMxfp4):
    """MXFP4 weights and MXFP4 activations."""

    operands = (FP4, FP4)
    rounding = Quantization.MXFP4

    @classmethod
    def _not_asked_for(cls, case: LayerSpec) -> str | None:
        if case.activation_quantization is cls.rounding:
            return None
        reason = "It would round activations to FP4, which this checkpoint was not made for"
        if case.activation_quantization or not cls._problem_of(case).has_plain_gate:
            return f"{reason}."
        return None if case.config.executor.lower() == cls.name else f"{reason}; set executor to aiter to accept that."


class RocmExpertsMxfp4Fp8(_RocmExpertsMxfp4):
    """MXFP4 weights and MXFP8 activations, as DeepSeek-V4 has them."""

    operands = (FP4, torch.float8_e4m3fn)
    rounding = Quantization.MXFP8

    @classmethod
    def _not_asked_for(cls, case: LayerSpec) -> str | None:
        if case.activation_quantization is cls.rounding:
            return None
        return "It would round activations to FP8; set fp8_activations to accept that."


class RocmExpertsMxfp4Bf16(_RocmExpertsMxfp4):
    """MXFP4 weights and unrounded activations, as gpt-oss has them."""

    operands = (FP4, torch.bfloat16)

    @classmethod
    def _unsupported(cls, case: LayerSpec) -> str | None:
        if case.activation.kind != "gpt_oss":
            return f"Under expert parallelism AITER has such kernels for gpt_oss only, not {case.activation.kind}."
        return super()._unsupported(case)
