"""Running one router and executor on batches chosen to break them."""

import math
from collections.abc import Sequence

from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.reference import Batch, RandomLayer, error_limit
from rtp_llm_mori.measure.verify import Finding, with_expected, worst_finding
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import choose
from rtp_llm_mori.tools.check.outcome import Outcome, from_all_ranks
from rtp_llm_mori.utils.errors import PeerError, describe

CROWDED = "crowded"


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
    """One rank's share of a random layer, with the batches for each capacity and their right outputs."""

    def __init__(self, layer: RandomLayer, placement: Placement, capacities: Sequence[int]) -> None:
        self._weights = layer.weights(placement.local)
        batches: list[tuple[str, Batch]] = []
        for capacity in capacities:
            for name, tokens in token_counts(capacity, placement.rank, placement.ep_size).items():
                x, weights, ids = layer.batch(tokens, seed=len(batches) * placement.ep_size + placement.rank)
                if name == CROWDED:
                    ids[:, 0] %= placement.most_per_rank
                batches.append((name, (x, weights, ids)))
        tests, each = with_expected(layer, batches), len(batches) // len(capacities)
        self._tests = {capacity: tests[i * each : (i + 1) * each] for i, capacity in enumerate(capacities)}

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
        tests, outputs = self._tests[case.config.max_tokens_per_rank], []
        with FusedMoeFactory(case.config) as factory:
            moe = factory.create(self._weights)
            factory.warmup()
            for test in tests:
                with factory.step(len(test.expected)):
                    outputs.append(moe(*test.batch))
        # Only now, so that an output which a later call overwrote shows.
        return worst_finding(tests, outputs, limit)
