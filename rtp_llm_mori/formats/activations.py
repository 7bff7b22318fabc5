"""How [R, H] activations are quantised. A real value is its code times its scale."""

from enum import Enum

import torch
from torch import Tensor

from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, dequantize_fp8, quantize_fp8
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE, dequantize_mxfp4, quantize_mxfp4
from rtp_llm_mori.formats.mxfp8 import dequantize_mxfp8, quantize_mxfp8
from rtp_llm_mori.utils.intmath import cdiv


class Quantization(Enum):
    FP8_BLOCK = "fp8_block"  # `LayerSpec.fp8_dtype` [R, H]; float32 scales [R, ceil(H / 128)]
    FP8_TOKEN = "fp8_token"  # `LayerSpec.fp8_dtype` [R, H]; float32 scales [R, 1]
    MXFP4 = "mxfp4"  # uint8 [R, H / 2]; E8M0 bytes [R, H / 32]
    MXFP8 = "mxfp8"  # OCP E4M3 [R, H]; E8M0 bytes [R, H / 32]. A checkpoint may allow it, but rows never travel so.

    @property
    def bits(self) -> int:
        return 4 if self is Quantization.MXFP4 else 8

    @property
    def tolerance(self) -> float:
        """Well above what this rounding does to a layer's worst row. A lost row is off by 1."""
        return 0.5 if self is Quantization.MXFP4 else 0.12

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self in (Quantization.MXFP4, Quantization.MXFP8) else torch.float32

    def block_size(self, width: int) -> int:
        """The values that share a scale."""
        return {Quantization.FP8_BLOCK: FP8_BLOCK_SIZE, Quantization.FP8_TOKEN: width}.get(self, MX_BLOCK_SIZE)

    def scales_per_row(self, width: int) -> int:
        return cdiv(width, self.block_size(width))

    def quantize(self, x: Tensor, fp8_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self is Quantization.MXFP4:
            return quantize_mxfp4(x, clip=False)
        if self is Quantization.MXFP8:
            return quantize_mxfp8(x)
        return quantize_fp8(x, self.block_size(x.shape[1]), fp8_dtype)

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        """In float32."""
        if self is Quantization.MXFP8:
            return dequantize_mxfp8(codes, scale)
        return (dequantize_mxfp4 if self is Quantization.MXFP4 else dequantize_fp8)(codes, scale)
