"""Random layers and batches, and the float32 answer that results are held against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.executors.aiter import RocmExpertsFp4PerGroup
from rtp_llm_mori.formats.base import DENSE_FORMATS, FP8_BLOCK, MX_BLOCK, Format, Quantization
from rtp_llm_mori.formats.fp8 import dequantize_fp8
from rtp_llm_mori.formats.mxfp4 import dequantize_mxfp4
from rtp_llm_mori.spec.activation import Activation
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy
from rtp_llm_mori.weights import ExpertWeights

Batch = tuple[Tensor, Tensor, Tensor]  # hidden states, top-k weights, top-k ids

_DTYPES = {format: dtype for dtype, format in DENSE_FORMATS.items()}
_CPU = torch.device("cpu")

# Well above what the coarsest rounding of activations does to the worst row. A lost row is off by 1.
_FP8, _FP4 = 0.12, 0.5
_LIMITS = {Format.FP32: 1e-4, Format.FP16: 4e-3, Format.FP8_BLOCK: _FP8, Format.FP8_CHANNEL: _FP8}
_BF16 = 0.025


@dataclass(frozen=True)
class RandomLayer:
    """Each expert has a seed of its own, so ranks on like devices agree without any holding them all."""

    config: MoeConfig
    format: Format = Format.BF16
    device: torch.device = _CPU
    bias: bool = False
    seed: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations."""
        asked = self.config.activation_dtype
        return _DTYPES.get(self.format, torch.bfloat16 if asked == "auto" else getattr(torch, asked))

    def weights(self, experts: Sequence[int]) -> ExpertWeights:
        """These experts, by global id, scaled so that tokens and activations are about 1."""
        stacks = {name: part.new_empty(len(experts), *part.shape) for name, part in self._expert(0).items()}
        for row, expert in enumerate(experts):
            for name, part in self._expert(expert).items():
                stacks[name][row] = part
        return ExpertWeights(**stacks)

    def batch(self, tokens: int, seed: int = 0) -> Batch:
        """A hard one: ids repeat, and some are negative."""
        config, generator = self.config, torch.Generator().manual_seed(seed)
        x = torch.randn(tokens, config.hidden_size, generator=generator).to(self.dtype)
        weights = torch.rand(tokens, config.moe_k, generator=generator) + 0.1
        ids = torch.randint(-2, config.expert_num, (tokens, config.moe_k), generator=generator)
        return x.to(self.device), weights.to(self.device), ids.to(self.device)

    def output(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Sequence[int] | None = None) -> Tensor:
        """The weighted sum over `experts`, all by default. It makes one expert at a time."""
        out, activation = torch.zeros_like(x, dtype=torch.float32), Activation.of(self.config)
        for expert in range(self.config.expert_num) if experts is None else experts:
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            if len(rows):
                parts = self._expert(expert)
                gate, up = self._project(parts, "gate_up", x[rows].float()).chunk(2, 1)
                out.index_add_(0, rows, self._project(parts, "down", activation(gate, up)) * weights[rows, slots, None])
        return out

    def _expert(self, expert: int) -> dict[str, Tensor]:
        # The CPU's generator keeps only 32 bits of a seed.
        generator = torch.Generator(self.device).manual_seed(hash((self.seed, expert)) & 0xFFFFFFFF)
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        parts = {}
        for name, halves, rows, columns in (("gate_up", 2, inner, hidden), ("down", 1, hidden, inner)):
            parts[name], scale = self._matrix(generator, halves, rows, columns)
            if scale is not None:
                parts[f"{name}_scale"] = scale
            if self.bias:
                bias = torch.randn(halves * rows, generator=generator, device=self.device)
                parts[f"{name}_bias"] = bias.to(self.dtype)
        return parts

    def _matrix(self, generator: torch.Generator, halves: int, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
        """Scales differ from block to block, so that one read from the wrong place shows."""

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self.device)

        if self.format is Format.MXFP4:
            middle = 125 - round(math.log2(columns) / 2)
            codes = empty(halves * rows, columns // 2, dtype=torch.uint8).random_(256, generator=generator)
            scale = empty(halves * rows, columns // MX_BLOCK, dtype=torch.uint8)
            return codes, scale.random_(middle - 1, middle + 2, generator=generator)
        values = empty(halves * rows, columns).normal_(generator=generator)
        if self.format in _DTYPES:
            return values.div_(columns**0.5).to(self.dtype), None
        blocks = (halves * math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
        scale = empty(*blocks) if self.format is Format.FP8_BLOCK else empty(halves * rows, 1)
        scale.uniform_(0.5, 1.5, generator=generator).div_(64 * columns**0.5)
        return values.mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn), scale

    def _project(self, parts: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
        matrix, scale = parts[name], parts.get(f"{name}_scale")
        if scale is not None and self.format is Format.MXFP4:
            matrix = dequantize_mxfp4(matrix, scale)
        elif scale is not None:
            halves = (2 if name == "gate_up" else 1, -1)
            matrix = dequantize_fp8(matrix.unflatten(0, halves), scale.unflatten(0, halves)).flatten(0, 1)
        return x @ matrix.float().T + parts.get(f"{name}_bias", 0)


def row_errors(out: Tensor, expected: Tensor) -> Tensor:
    """Each row's distance from the right one, relative to that one's length. Infinite where it holds NaN."""
    errors = (out.to(expected) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def error_limit(case: LayerSpec, strategy: Strategy) -> float:
    """For `row_errors`."""
    roundings = {strategy.executor.input_quantization(case), strategy.wire and strategy.wire.quantization} - {None}
    if Quantization.MXFP4 in roundings or strategy.executor is RocmExpertsFp4PerGroup:
        return _FP4
    return _FP8 if roundings else _LIMITS.get(case.format, _BF16)
