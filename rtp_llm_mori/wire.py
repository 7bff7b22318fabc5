"""Quantising tokens for the trip between ranks."""

from dataclasses import dataclass

from rtp_llm_mori import quant
from rtp_llm_mori.case import Case
from rtp_llm_mori.formats import FP8_BLOCK, MX_BLOCK, Quantization
from rtp_llm_mori.rows import Rows


@dataclass(frozen=True)
class Wire:
    case: Case
    quantization: Quantization
    executor_takes_it: bool

    @classmethod
    def choose(cls, case: Case, native: Quantization | None) -> "Wire | None":
        """`native` is what the executor would make of its input anyway, so sending that loses nothing."""
        asked, hidden = case.config.wire_format, case.config.hidden_size
        if asked == "mxfp4" and hidden % MX_BLOCK:
            raise ValueError(f"wire_format mxfp4 needs a hidden_size that is a multiple of {MX_BLOCK}, not {hidden}")
        chosen = {
            "auto": native if case.placement.ep_size > 1 else None,
            "none": None,
            "fp8": native if native is Quantization.FP8_TOKEN else Quantization.FP8_BLOCK,
            "mxfp4": Quantization.MXFP4,
        }[asked]
        return cls(case, chosen, chosen is native) if chosen else None

    def encode(self, tokens: Rows) -> Rows:
        if self.quantization is Quantization.MXFP4:
            codes, scale = quant.quantize_mxfp4(tokens.x)
        else:
            block = FP8_BLOCK if self.quantization is Quantization.FP8_BLOCK else tokens.x.shape[1]
            codes, scale = quant.quantize_fp8(tokens.x, block, self.case.fp8_dtype)
        return tokens._replace(x=codes, scale=scale)

    def decode(self, rows: Rows) -> Rows:
        if self.executor_takes_it or rows.scale is None:
            return rows
        expand = quant.dequantize_mxfp4 if self.quantization is Quantization.MXFP4 else quant.dequantize_fp8
        return rows._replace(x=expand(rows.x, rows.scale).to(self.case.dtype), scale=None)
