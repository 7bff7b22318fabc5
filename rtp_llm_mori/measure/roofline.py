"""The least time that the experts could take, from what this device is seen to do."""

import math
from typing import NamedTuple

import torch

from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.measure.routing import RankLoad
from rtp_llm_mori.measure.timer import Timer
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.weights import ExpertWeights


class Roofline(NamedTuple):
    bytes_per_us: float  # of a long read
    flops_per_us: float  # of a large dense matrix product

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Roofline":
        on_gpu = device.type == "cuda"
        stream = torch.ones(1 << (29 if on_gpu else 24), device=device)
        side = 8192 if on_gpu else 256
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        timer = Timer(device, graph=on_gpu)
        reading, multiplying = timer.compare([lambda _: stream.sum(), lambda _: matrix @ matrix.T])
        return cls(stream.nbytes / reading.us, 2 * side**3 / multiplying.us)

    def least_us(self, moved: int, flops: int, speedup: int = 1) -> float:
        return max(moved / self.bytes_per_us, flops / (speedup * self.flops_per_us))


def least_work(case: LayerSpec, weights: ExpertWeights, share: RankLoad) -> tuple[int, int]:
    """Bytes that must cross the device's memory, and floating-point operations."""
    hidden, size = case.config.hidden_size, sum(map(math.prod, case.matrix_shapes.values()))
    each_expert = sum(part[:1].nbytes for part in weights.tensors().values())
    return share.experts * each_expert + 2 * share.rows * hidden * case.dtype.itemsize, 2 * share.pairs * size


def matrix_speedup(case: LayerSpec) -> int:
    """Matrix units double their rate each time that both operands halve in width."""
    quantization = case.activation_quantization
    if case.hardware.device.type != "cuda" or quantization is None:
        return 1
    is_microscaled = quantization in (Quantization.MXFP4, Quantization.MXFP8)
    return 1 if is_microscaled and case.hardware.arch != "gfx950" else 16 // quantization.bits
