"""How [R, H] activations are quantised. A real value is its code times its scale."""

from enum import Enum

import torch
from torch import Tensor

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, dequantize_fp8, quantize_fp8
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE, dequantize_mxfp4, quantize_mxfp4
from rtp_llm_mori.utils.intmath import cdiv


class Quantization(Enum):
    FP8_BLOCK = "fp8_block"  # `LayerSpec.fp8_dtype` [R, H]; float32 scales [R, ceil(H / 128)]
    FP8_TOKEN = "fp8_token"  # `LayerSpec.fp8_dtype` [R, H]; float32 scales [R, 1]
    MXFP4 = "mxfp4"  # uint8 [R, H / 2]; E8M0 bytes [R, H / 32]

    @property
    def bits(self) -> int:
        return 4 if self is Quantization.MXFP4 else 8

    @property
    def tolerance(self) -> float:
        """Well above what this rounding does to a layer's worst row. A lost row is off by 1."""
        return 0.5 if self is Quantization.MXFP4 else 0.12

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self is Quantization.MXFP4 else torch.float32

    def block_size(self, width: int) -> int:
        """The values that share a scale."""
        return {Quantization.FP8_BLOCK: FP8_BLOCK_SIZE, Quantization.MXFP4: MX_BLOCK_SIZE}.get(self, width)

    def scales_per_row(self, width: int) -> int:
        return cdiv(width, self.block_size(width))

    def quantize(self, x: Tensor, fp8_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self is Quantization.MXFP4:
            return quantize_mxfp4(x, clip=False)
        return quantize_fp8(x, self.block_size(x.shape[1]), fp8_dtype)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        """In float32."""
        return (dequantize_mxfp4 if self is Quantization.MXFP4 else dequantize_fp8)(codes, scale)
