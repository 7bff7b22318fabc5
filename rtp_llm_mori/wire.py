"""Quantising tokens for the trip between ranks."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType

import torch

from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows


@dataclass(frozen=True)
class Wire:
    case: LayerSpec
    quantization: Quantization
    executor_takes_it: bool

    @classmethod
    def choose(cls, case: LayerSpec, native: Quantization | None) -> "Wire | None":
        """`native` is what the executor would make of its input anyway, so sending that loses nothing."""
        asked, hidden = case.config.wire_format, case.config.hidden_size
        if asked == "mxfp4" and hidden % MX_BLOCK_SIZE:
            raise ValueError(
                f"wire_format mxfp4 needs a hidden_size that is a multiple of {MX_BLOCK_SIZE}, not {hidden}"
            )
        chosen = {
            "auto": native if case.senders > 1 else None,
            "none": None,
            "fp8": native if native is Quantization.FP8_TOKEN else Quantization.FP8_BLOCK,
            "mxfp4": Quantization.MXFP4,
        }[asked]
        return cls(case, chosen, chosen is native) if chosen else None

    def encode(self, tokens: Rows) -> Rows:
        x, dtype = tokens.x, self.case.fp8_dtype
        block = FP8_BLOCK_SIZE if self.quantization is Quantization.FP8_BLOCK else None
        is_mxfp4 = self.quantization is Quantization.MXFP4
        if kernels := self._kernels:
            codes, scale = kernels.quantize_mxfp4(x) if is_mxfp4 else kernels.quantize_fp8(x, block, dtype)
        else:
            codes, scale = self.quantization.quantize(x, dtype)
        return Rows(codes, tokens.weights, tokens.ids, scale, tokens.count)

    def decode(self, rows: Rows) -> Rows:
        if self.executor_takes_it or rows.scale is None:
            return rows
        if kernels := self._kernels:
            x = kernels.expand(rows.x, rows.scale, rows.count, self.case.dtype)
        else:
            x = self.quantization.dequantize(rows.x, rows.scale).to(self.case.dtype)
        return Rows(x, rows.weights, rows.ids, None, rows.count)

    def warmup(self) -> None:
        """Compile whatever `encode` and `decode` could need."""
        x = torch.zeros(1, self.case.config.hidden_size, dtype=self.case.dtype, device=self.case.hardware.device)
        rows = self.encode(Rows(x, x, x))  # neither looks at the routes
        for count in (None, x.new_ones(1, dtype=torch.int32)):
            self.decode(rows._replace(count=count))

    @cached_property
    def _kernels(self) -> ModuleType | None:
        """The fused kernels, where they run: Triton has no FP8 on NVIDIA cards before Ada."""
        hardware = self.case.hardware
        if hardware.device.type != "cuda":
            return None
        if self.quantization is not Quantization.MXFP4 and not hardware.is_amd and int(hardware.arch[3:]) < 89:
            return None
        return import_module("rtp_llm_mori.kernels.wire")
