"""One file for each number format, in plain torch. A new one is listed here, and by the executors that run it."""

from rtp_llm_mori.formats.activations import Quantization
from rtp_llm_mori.formats.base import Format, Matrix
from rtp_llm_mori.formats.dense import BF16, DENSE_FORMATS, FP16, FP32
from rtp_llm_mori.formats.fp8 import FP8_BLOCK, FP8_CHANNEL
from rtp_llm_mori.formats.mxfp4 import MXFP4

__all__ = [
    "BF16",
    "DENSE_FORMATS",
    "FORMATS_BY_NAME",
    "FP8_BLOCK",
    "FP8_CHANNEL",
    "FP16",
    "FP32",
    "MXFP4",
    "Format",
    "Matrix",
    "Quantization",
    "format_of",
]

FORMATS_BY_NAME: dict[str, Format] = {it.name: it for it in (BF16, FP16, FP32, MXFP4, FP8_BLOCK, FP8_CHANNEL)}


def format_of(gate_up: Matrix, down: Matrix) -> Format:
    """The first that dtypes and shapes allow."""
    for format in FORMATS_BY_NAME.values():
        if format.matches(gate_up, down):
            return format
    raise ValueError(
        f"gate_up is {gate_up.values.dtype}; use bfloat16, float16, float32, float8_e4m3, or uint8 for MXFP4"
    )
