"""Running one router and executor on batches chosen to break them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.reference import RandomLayer, error_limit
from rtp_llm_mori.measure.verify import Finding, TestBatch, Verifier
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import choose
from rtp_llm_mori.tools.check.outcome import Outcome, from_all_ranks
from rtp_llm_mori.utils.errors import PeerError, describe

CROWDED, UNEVEN = "crowded", "uneven"
_LARGE = 4  # the spread of tokens that reach gpt_oss's usual clamp


def token_counts(capacity: int, rank: int, size: int) -> dict[str, int]:
    """Large batches come before small ones, so that those meet stale rows."""
    return {
        CROWDED: capacity,  # every token goes to rank 0, whose buffers are then full
        UNEVEN: (capacity, 1, capacity // 2 + 1, capacity // 3)[rank % 4],
        "multi-chunk": (2 * capacity + 1, 0, capacity + 1)[rank % 3],
        "all idle": 0,
        "all but one idle": min(3, capacity) if rank == size - 1 else 0,
    }


def random_layer(case: LayerSpec) -> RandomLayer:
    return RandomLayer(case.config, case.format, case.hardware.device, case.has_bias)


class Trials:
    """One rank's share of a random layer, with the batches for each capacity and their right outputs."""

    def __init__(self, case: LayerSpec, capacities: Sequence[int]) -> None:
        layer, placement = random_layer(case), case.placement
        self._weights = layer.weights(placement.local)
        self._spans: dict[int, slice] = {}
        tests: list[TestBatch] = []
        for capacity in capacities:
            mine = _capacity_tests(layer, placement, capacity, seed=len(tests))
            self._spans[capacity] = slice(len(tests), len(tests) + len(mine))
            tests += mine
        self._verifier = Verifier(layer, tests)

    def run(self, case: LayerSpec) -> Outcome:
        """Collective."""
        return _outcome(case, partial(self._finding, case))

    def _finding(self, case: LayerSpec) -> Finding:
        span, outputs = self._spans[case.config.max_tokens_per_rank], []
        with FusedMoeFactory(case.config) as factory:
            moe = factory.create(self._weights)
            factory.warmup()
            for test in self._verifier.tests[span]:
                with factory.step(len(test.batch[0])):
                    outputs.append(moe(*test.batch))
        # Only now, so that an output which a later call overwrote shows.
        return self._verifier.finding(moe.case, moe.strategy, outputs, span.start)


def feature_trial(case: LayerSpec) -> Outcome:
    """Collective. One full batch and no warm-up, since each feature has kernels of its own to compile."""

    def finding() -> Finding:
        layer = random_layer(case)
        x, weights, ids = layer.batch(case.config.max_tokens_per_rank, seed=case.placement.rank)
        if not case.config.swiglu_limit:  # under a tight clamp, large tokens would only magnify rounding
            x[::2] *= _LARGE
        with FusedMoeFactory(case.config) as factory:
            moe = factory.create(layer.weights(factory.local_experts))
            out = moe(x, weights, ids)
        return Verifier(layer, [TestBatch("only", (x, weights, ids))]).finding(moe.case, moe.strategy, [out])

    return _outcome(case, finding)


def _outcome(case: LayerSpec, attempt: Callable[[], Finding]) -> Outcome:
    """An exception is a failure of this trial alone."""
    strategy = choose(case)
    try:
        finding = attempt()
    except Exception as error:
        is_mine = not isinstance(error, PeerError)
        finding = Finding(math.inf, error_limit(case, strategy), describe(error), is_first_hand=is_mine)
    return Outcome.of(case, strategy, from_all_ranks(finding))


def _capacity_tests(layer: RandomLayer, placement: Placement, capacity: int, seed: int) -> list[TestBatch]:
    tests = []
    for number, (name, tokens) in enumerate(token_counts(capacity, placement.rank, placement.ep_size).items(), seed):
        x, weights, ids = layer.batch(tokens, seed=number * placement.ep_size + placement.rank)
        if name == CROWDED:
            ids[:, 0] %= placement.most_per_rank
        if name == UNEVEN:  # the other dtypes that hosts pass
            weights, ids = weights.to(layer.dtype), ids.int()
        tests.append(TestBatch(name, (x, weights, ids)))
    return tests
