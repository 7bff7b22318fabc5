"""Holding results against the references: the one check behind `check`, `tune` and `bench`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.executors.triton import TritonExperts
from rtp_llm_mori.measure.reference import Batch, RandomLayer, error_limit, row_errors
from rtp_llm_mori.measure.rounding import KernelArithmetic
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.strategy.select import Strategy

_MIN_ROWS = 16  # for their median to be steady


class TestBatch(NamedTuple):
    name: str
    batch: Batch


@dataclass(frozen=True)
class Finding:
    """What one rank saw."""

    error: float  # of the worst row
    limit: float
    failure: str | None
    median_error: float | None = None  # where the reference rounds as the kernels do
    is_first_hand: bool = True  # and not the echo of another rank's failure


def kernel_limits(case: LayerSpec) -> tuple[float, float]:
    """Of the worst and of the median row's error, against the reference that rounds as our kernels do.

    The order of a sum tips a few roundings. In FP8 one tipped peak re-rounds its whole block, so a rare row
    moves by percents; a GPU's FP8 matrix units, which keep fewer bits than float32, tip more of them.
    """
    step, on_gpu = torch.finfo(case.dtype).eps, case.hardware.device.type == "cuda"
    median = step if on_gpu or case.placement.ep_size > 1 else 5e-4  # ranks round their partial sums
    if TritonExperts.input_quantization(case):
        return (0.08, 0.015) if on_gpu else (0.05, max(median, 2e-3))
    return 3 * step, median


class Verifier:
    """Batches with their right outputs, summed over `experts` (all by default)."""

    def __init__(self, layer: RandomLayer, tests: Sequence[TestBatch], experts: Sequence[int] | None = None) -> None:
        self.tests, self._layer, self._experts = tests, layer, experts
        # All at once, since each pass makes every expert anew.
        self._rows = Rows(*map(torch.cat, zip(*(test.batch for test in tests), strict=True)))
        self._sizes = [len(test.batch[0]) for test in tests]
        self._exact = layer.output(self._rows.x, self._rows.weights, self._rows.ids, experts).split(self._sizes)
        self._rounded: dict[object, Sequence[Tensor]] = {}  # by how tokens travel

    def finding(self, case: LayerSpec, strategy: Strategy, outputs: Sequence[Tensor], first: int = 0) -> Finding:
        """`outputs` are those of the tests from `first` on."""
        tests = self.tests[first:]
        finding = _worst_row(zip(tests, outputs, self._exact[first:], strict=False), error_limit(case, strategy))
        if finding.failure or not issubclass(strategy.executor, TritonExperts):
            return finding
        expected, (worst_limit, limit) = self._rounded_outputs(case, strategy)[first:], kernel_limits(case)
        finding = _worst_row(zip(tests, outputs, expected, strict=False), worst_limit)
        errors = torch.cat([row_errors(*pair)[pair[1].any(1)] for pair in zip(outputs, expected, strict=False)])
        if finding.failure or len(errors) < _MIN_ROWS:
            return finding
        median = float(errors.median())
        failure = f"the median row is off by {median:.3g} (limit {limit:g})" if median > limit else None
        return replace(finding, failure=failure, median_error=median)

    def _rounded_outputs(self, case: LayerSpec, strategy: Strategy) -> Sequence[Tensor]:
        wire, rows = strategy.wire, self._rows
        if (key := wire and wire.quantization) not in self._rounded:
            x = rows.x
            if wire:
                sent = wire.decode(wire.encode(rows))
                x = sent.x if sent.scale is None else wire.quantization.dequantize(sent.x, sent.scale)
            out = self._layer.output(x, rows.weights, rows.ids, self._experts, KernelArithmetic(case))
            self._rounded[key] = out.to(case.dtype).float().split(self._sizes)
        return self._rounded[key]


def first_failure(failures: Sequence[str | None]) -> str | None:
    """Of one for each rank."""
    return next((f"on rank {rank}, {failure}" for rank, failure in enumerate(failures) if failure), None)


def _worst_row(results: Iterable[tuple[TestBatch, Tensor, Tensor]], limit: float) -> Finding:
    scored = [(row_errors(out, expected), test.name) for test, out, expected in results if len(out)]
    errors, name = max(scored, key=lambda each: float(each[0].max()))
    worst, row = float(errors.max()), int(errors.argmax())
    how = f"is off by {worst:.3g} (limit {limit:g})" if math.isfinite(worst) else "holds NaN or an infinity"
    wrong = f"{int((errors > limit).sum())} of {len(errors)} rows of the {name} batch are wrong"
    return Finding(worst, limit, f"{wrong}; row {row} {how}" if worst > limit else None)
