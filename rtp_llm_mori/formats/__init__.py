"""One file for each number format, in plain torch. A new one is listed here, and by the executors that run it."""

from rtp_llm_mori.formats.activations import Quantization
from rtp_llm_mori.formats.base import Format, Matrix
from rtp_llm_mori.formats.dense import BF16, DENSE_FORMATS, FP16, FP32
from rtp_llm_mori.formats.fp8 import FP8_BLOCK, FP8_CHANNEL
from rtp_llm_mori.formats.int4 import INT4, INT4_FORMATS
from rtp_llm_mori.formats.mxfp4 import MXFP4
from rtp_llm_mori.formats.nvfp4 import NVFP4

__all__ = [
    "BF16",
    "DENSE_FORMATS",
    "FORMATS_BY_NAME",
    "FP8_BLOCK",
    "FP8_CHANNEL",
    "FP16",
    "FP32",
    "INT4",
    "INT4_FORMATS",
    "MXFP4",
    "NVFP4",
    "Format",
    "Matrix",
    "Quantization",
    "format_of",
]

FORMATS_BY_NAME: dict[str, Format] = {
    it.name: it for it in (BF16, FP16, FP32, NVFP4, MXFP4, FP8_BLOCK, FP8_CHANNEL, *INT4_FORMATS.values())
}


def format_of(gate_up: Matrix, down: Matrix) -> Format:
    """The first that dtypes and shapes allow."""
    for format in FORMATS_BY_NAME.values():
        if format.matches(gate_up, down):
            return format
    raise ValueError(
        f"gate_up is {gate_up.values.dtype}; use bfloat16, float16, float32, float8_e4m3, uint8 for MXFP4 and NVFP4, "
        "or int32 for INT4 with a scale for every 32, 64 or 128 values"
    )
