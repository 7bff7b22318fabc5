"""Holding results against the reference: the one check behind `check`, `tune` and `bench`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.measure.reference import Batch, RandomLayer, row_errors


class TestBatch(NamedTuple):
    name: str
    batch: Batch
    expected: Tensor


class Finding(NamedTuple):
    """The worst that one rank saw."""

    error: float
    what: str
    is_first_hand: bool = True  # and not the echo of another rank's failure


def with_expected(
    layer: RandomLayer, batches: Sequence[tuple[str, Batch]], experts: Sequence[int] | None = None
) -> list[TestBatch]:
    """Named batches with their right outputs. All at once, since each pass makes every expert anew."""
    x, weights, ids = map(torch.cat, zip(*(batch for _, batch in batches), strict=True))
    outputs = layer.output(x, weights, ids, experts).split([len(batch[0]) for _, batch in batches])
    return [TestBatch(name, batch, output) for (name, batch), output in zip(batches, outputs, strict=True)]


def worst_finding(tests: Iterable[TestBatch], outputs: Iterable[Tensor], limit: float) -> Finding:
    findings = [_judged(test, out, limit) for test, out in zip(tests, outputs, strict=True) if len(out)]
    return max(findings, key=lambda finding: finding.error)


def first_failure(failures: Sequence[str | None]) -> str | None:
    """Of one for each rank."""
    return next((f"on rank {rank}, {failure}" for rank, failure in enumerate(failures) if failure), None)


def _judged(test: TestBatch, out: Tensor, limit: float) -> Finding:
    errors = row_errors(out, test.expected)
    worst, row = float(errors.max()), int(errors.argmax())
    how = f"is off by {worst:.3g} (limit {limit:g})" if out[row].isfinite().all() else "holds NaN or an infinity"
    wrong = f"{int((errors > limit).sum())} of {len(out)} rows of the {test.name} batch are wrong"
    return Finding(worst, f"{wrong}; row {row} {how}")
