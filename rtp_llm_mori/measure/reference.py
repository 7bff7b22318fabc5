"""Random layers and batches, and the float32 answer that results are held against."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.executors.aiter import RocmExperts
from rtp_llm_mori.formats import BF16, Format
from rtp_llm_mori.formats.base import MatrixShape, expert_shapes
from rtp_llm_mori.formats.dense import Dense
from rtp_llm_mori.spec.activation import Activation
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy
from rtp_llm_mori.weights import ExpertWeights, named_parts

Batch = tuple[Tensor, Tensor, Tensor]  # hidden states, top-k weights, top-k ids

_CPU = torch.device("cpu")


class Arithmetic:
    """Where a reference rounds. This one works in float32 throughout."""

    dtype = weight_dtype = torch.float32

    def tokens(self, x: Tensor) -> Tensor:
        return x

    def inner(self, values: Tensor) -> Tensor:
        """Between an expert's two matrices."""
        return values

    def result(self, values: Tensor) -> Tensor:
        """Of one expert, before its routing weight."""
        return values


FLOAT32 = Arithmetic()


def expert_sum(
    config: MoeConfig,
    format: Format,
    batch: Batch,
    experts: Iterable[int],
    weights_of: Callable[[int], ExpertWeights],
    arithmetic: Arithmetic,
) -> Tensor:
    """The weighted sum over `experts`, whose weights it asks for one at a time. The caller rounds the tokens."""
    (x, weights, ids), activation, dtype = batch, Activation.of(config), arithmetic.dtype
    shapes = expert_shapes(config.hidden_size, config.intermediate_size, activation.gated)

    def project(parts: ExpertWeights, name: str, inputs: Tensor) -> Tensor:
        matrix = format.dequantize(parts.matrix(name), shapes[name].projections, arithmetic.weight_dtype)
        product, bias = inputs.to(dtype) @ matrix.to(dtype).T, getattr(parts, f"{name}_bias")
        return product if bias is None else product + bias

    out = torch.zeros_like(x, dtype=dtype)
    for expert in experts:
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        if len(rows):
            parts, inputs, weight = weights_of(expert), x[rows], weights[rows, slots, None]
            if config.weight_on_input:
                inputs, weight = (inputs * weight).to(x.dtype), torch.ones_like(weight)
            inner = arithmetic.inner(activation(project(parts, "gate_up", inputs)))
            result = arithmetic.result(project(parts, "down", inner))
            out.index_add_(0, rows, result.to(dtype) * weight)
    return out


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

    @property
    def expert_size(self) -> int:
        """The weights in one expert."""
        return sum(map(math.prod, self._shapes.values()))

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

    def output(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        experts: Sequence[int] | None = None,
        arithmetic: Arithmetic = FLOAT32,
    ) -> Tensor:
        """The weighted sum over `experts`, all by default. It makes one expert at a time."""
        batch = (arithmetic.tokens(x), weights, ids)
        experts = range(self.config.expert_num) if experts is None else experts
        return expert_sum(
            self.config, self.format, batch, experts, lambda it: ExpertWeights(**self._expert(it)), arithmetic
        )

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


def row_errors(out: Tensor, expected: Tensor) -> Tensor:
    """Each row's distance from the right one, relative to that one's length. Infinite where it holds NaN."""
    errors = (out.to(expected) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def error_limit(case: LayerSpec, strategy: Strategy) -> float:
    """For `row_errors`."""
    roundings = [strategy.executor.input_quantization(case), strategy.wire.quantization if strategy.wire else None]
    if issubclass(strategy.executor, RocmExperts):  # its kernels round even the rows that it cannot take rounded
        roundings.append(strategy.executor.rounding)
    return max(it.tolerance for it in (case.format, *roundings) if it)
