"""Running one router and executor on batches chosen to break them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.reference import Batch, RandomLayer, error_limit, row_errors
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import choose
from rtp_llm_mori.tools.check.outcome import Finding, Outcome, from_all_ranks
from rtp_llm_mori.utils.errors import PeerError, describe

CROWDED = "crowded"


class TestBatch(NamedTuple):
    name: str
    batch: Batch
    expected: Tensor


def token_counts(capacity: int, rank: int, size: int) -> dict[str, int]:
    """Large batches come before small ones, so that those meet stale rows."""
    return {
        CROWDED: capacity,  # every token goes to rank 0, whose buffers are then full
        "uneven": (capacity, 1, capacity // 2 + 1, capacity // 3)[rank % 4],
        "multi-chunk": (2 * capacity + 1, 0, capacity + 1)[rank % 3],
        "all idle": 0,
        "all but one idle": min(3, capacity) if rank == size - 1 else 0,
    }


class Trials:
    """One rank's share of a random layer, with the batches for each capacity and their right answers."""

    def __init__(self, layer: RandomLayer, placement: Placement, capacities: Sequence[int]) -> None:
        self._weights = layer.weights(placement.local)
        asked: list[tuple[int, str, Batch]] = []
        for capacity in capacities:
            for name, tokens in token_counts(capacity, placement.rank, placement.ep_size).items():
                x, weights, ids = layer.batch(tokens, seed=len(asked) * placement.ep_size + placement.rank)
                if name == CROWDED:
                    ids[:, 0] %= placement.most_per_rank
                asked.append((capacity, name, (x, weights, ids)))
        # All at once, since each answer means making every expert anew.
        x, weights, ids = map(torch.cat, zip(*(batch for *_, batch in asked), strict=True))
        answers = layer.output(x, weights, ids).split([len(batch[0]) for *_, batch in asked])
        self._questions: dict[int, list[TestBatch]] = {capacity: [] for capacity in capacities}
        for (capacity, name, batch), answer in zip(asked, answers, strict=True):
            self._questions[capacity].append(TestBatch(name, batch, answer))

    def run(self, case: LayerSpec) -> Outcome:
        """Collective. An exception is a failure of this trial alone."""
        strategy = choose(case)
        limit = error_limit(case, strategy)
        try:
            finding = self._worst(case, limit)
        except Exception as error:
            finding = Finding(math.inf, describe(error), is_first_hand=not isinstance(error, PeerError))
        return Outcome.of(case, strategy, from_all_ranks(finding), limit)

    def _worst(self, case: LayerSpec, limit: float) -> Finding:
        questions, outputs = self._questions[case.config.max_tokens_per_rank], []
        with FusedMoeFactory(case.config) as factory:
            moe = factory.create(self._weights)
            factory.warmup()
            for question in questions:
                with factory.step(len(question.expected)):
                    outputs.append(moe(*question.batch))
        # Only now, so that an output which a later call overwrote shows.
        findings = [_judged(*each, limit) for each in zip(questions, outputs, strict=True) if len(each[1])]
        return max(findings, key=lambda finding: finding.error)


def _judged(question: TestBatch, out: Tensor, limit: float) -> Finding:
    errors = row_errors(out, question.expected)
    worst, row = float(errors.max()), int(errors.argmax())
    how = f"is off by {worst:.3g} (limit {limit:g})" if out[row].isfinite().all() else "holds NaN or an infinity"
    wrong = f"{int((errors > limit).sum())} of {len(out)} rows of the {question.name} batch are wrong"
    return Finding(worst, f"{wrong}; row {row} {how}")
