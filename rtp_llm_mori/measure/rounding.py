"""A reference that rounds where the Triton executor does, so that its kernels can be held to a tight limit."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.formats import NVFP4, Quantization
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, Fp8
from rtp_llm_mori.kernels.gemm.repack import inner_dtype, result_dtype
from rtp_llm_mori.measure.reference import Arithmetic, expert_sum
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.weights import ExpertWeights


class KernelArithmetic(Arithmetic):
    def __init__(self, case: LayerSpec) -> None:
        self._case = case
        self._quantization = case.activation_quantization if isinstance(case.format, Fp8) else None
        # On a GPU float64 is slow, and the matrix units' own sums are no better than float32's.
        self.dtype = torch.float64 if case.hardware.device.type == "cpu" else torch.float32
        # FP8 and NVFP4 weights are exact in the kernels, which apply their float32 scales to the sums.
        self.weight_dtype = torch.float32 if self._quantization or case.format == NVFP4 else case.dtype

    def tokens(self, x: Tensor) -> Tensor:
        return self._through_fp8(x, self._quantization.block_size(x.shape[1])) if self._quantization else x

    def inner(self, values: Tensor) -> Tensor:
        stored = values.to(inner_dtype(self._case))
        return self._through_fp8(stored, FP8_BLOCK_SIZE) if self._quantization else stored

    def result(self, values: Tensor) -> Tensor:
        return values.to(result_dtype(self._case))

    def _through_fp8(self, x: Tensor, block: int) -> Tensor:
        """The kernels multiply by reciprocals. Dividing would tip a few codes, and move a row by 2e-2."""
        dtype, width = self._case.fp8_dtype, x.shape[1]
        largest = torch.finfo(dtype).max
        blocks = F.pad(x.float(), (0, -width % block)).unflatten(1, (-1, block))
        scale = (blocks.abs().amax(2, keepdim=True) * (1 / largest)).clamp(min=2.0**-126)
        codes = (blocks * scale.reciprocal()).clamp(-largest, largest).to(dtype)
        return (codes.to(self.dtype) * scale).flatten(1)[:, :width]


def rounded_output(case: LayerSpec, weights: ExpertWeights, rows: Rows) -> Tensor:
    """What `TritonExperts.run` should write for a rank that holds `weights`, taking every row as live."""
    arithmetic, local = KernelArithmetic(case), case.placement.local
    x = arithmetic.tokens(rows.x) if rows.scale is None else Quantization.FP8_BLOCK.dequantize(rows.x, rows.scale)

    def expert(number: int) -> ExpertWeights:
        return ExpertWeights(**{name: part[number - local.start] for name, part in weights.tensors().items()})

    return expert_sum(case.config, case.format, (x, rows.weights, rows.ids), local, expert, arithmetic).to(case.dtype)
