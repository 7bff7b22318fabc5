"""Random layers and batches, and the float32 answer that results are held against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.executors.aiter import RocmExpertsFp4PerGroup
from rtp_llm_mori.formats import BF16, Format, Quantization
from rtp_llm_mori.formats.base import MatrixShape, expert_shapes
from rtp_llm_mori.formats.dense import Dense
from rtp_llm_mori.spec.activation import Activation
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy
from rtp_llm_mori.weights import ExpertWeights, named_parts

Batch = tuple[Tensor, Tensor, Tensor]  # hidden states, top-k weights, top-k ids

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class RandomLayer:
    """Each expert has a seed of its own, so ranks on like devices agree without any holding them all."""

    config: MoeConfig
    format: Format = BF16
    device: torch.device = _CPU
    bias: bool = False
    seed: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations."""
        if isinstance(self.format, Dense):
            return self.format.dtype
        asked = self.config.activation_dtype
        return torch.bfloat16 if asked == "auto" else getattr(torch, asked)

    @property
    def _shapes(self) -> dict[str, MatrixShape]:
        return expert_shapes(self.config.hidden_size, self.config.intermediate_size, Activation.of(self.config).gated)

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
                inner = activation(self._project(parts, "gate_up", x[rows].float()))
                out.index_add_(0, rows, self._project(parts, "down", inner) * weights[rows, slots, None])
        return out

    def _expert(self, expert: int) -> dict[str, Tensor]:
        # The CPU's generator keeps only 32 bits of a seed.
        generator = torch.Generator(self.device).manual_seed(hash((self.seed, expert)) & 0xFFFFFFFF)
        parts: dict[str, Tensor] = {}
        for name, shape in self._shapes.items():
            parts |= named_parts(name, self.format.random(shape, generator))
            if self.bias:
                bias = torch.randn(shape.projections * shape.rows, generator=generator, device=self.device)
                parts[f"{name}_bias"] = bias.to(self.dtype)
        return parts

    def _project(self, parts: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
        matrix = self.format.dequantize(
            ExpertWeights(**parts).matrix(name), self._shapes[name].projections, torch.float32
        )
        return x @ matrix.T + parts.get(f"{name}_bias", 0)


def row_errors(out: Tensor, expected: Tensor) -> Tensor:
    """Each row's distance from the right one, relative to that one's length. Infinite where it holds NaN."""
    errors = (out.to(expected) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def error_limit(case: LayerSpec, strategy: Strategy) -> float:
    """For `row_errors`."""
    roundings = [strategy.executor.input_quantization(case), strategy.wire.quantization if strategy.wire else None]
    if strategy.executor is RocmExpertsFp4PerGroup:  # its kernels round even the rows that it cannot take rounded
        roundings.append(Quantization.MXFP4)
    return max(it.tolerance for it in (case.format, *roundings) if it)
