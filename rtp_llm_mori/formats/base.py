"""The number formats of weights and of quantised activations."""

from enum import Enum

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FP8_BLOCK = 128
MX_BLOCK = 32


class Format(Enum):
    """How a layer's expert weights are stored."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"
    MXFP4 = "mxfp4"
    FP8_BLOCK = "fp8_block"
    FP8_CHANNEL = "fp8_channel"


DENSE_FORMATS = {torch.bfloat16: Format.BF16, torch.float16: Format.FP16, torch.float32: Format.FP32}


class Quantization(Enum):
    """How [R, H] activations are quantised. A real value is its code times its scale."""

    FP8_BLOCK = "fp8_block"  # `LayerSpec.fp8_dtype` [R, H]; float32 scales [R, ceil(H / 128)]
    FP8_TOKEN = "fp8_token"  # `LayerSpec.fp8_dtype` [R, H]; float32 scales [R, 1]
    MXFP4 = "mxfp4"  # uint8 [R, H / 2]; E8M0 bytes [R, H / 32]
