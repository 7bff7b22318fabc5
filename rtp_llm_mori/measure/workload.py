"""A batch to time on a built layer, and the check that must pass before the time counts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from rtp_llm_mori.config import is_balanced
from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.reference import Batch, RandomLayer
from rtp_llm_mori.measure.routing import Routing, routed_batch
from rtp_llm_mori.measure.verify import TestBatch, Verifier
from rtp_llm_mori.spec.rows import Rows


class Workload:
    """`tokens` on every rank, for the factory's only layer, which holds `layer`'s weights."""

    def __init__(self, factory: FusedMoeFactory, layer: RandomLayer, tokens: int, routing: Routing, seed: int) -> None:
        self.factory, self.layer, self.tokens = factory, layer, tokens
        (self.moe,) = factory.layers
        self._ranks = factory.coordinator.size
        self.whole = routed_batch(layer, tokens, self._ranks, routing, seed)
        self.mine = self._my_part(self.whole)
        self._arrived = self._received(self.whole)

    @contextmanager
    def step(self) -> Iterator[None]:
        with self.factory.step(counts=[self.tokens] * self._ranks):
            yield

    def run_layer(self) -> Tensor:
        return self.moe(*self.mine)

    def run_router(self) -> None:
        """Dispatch and combine, which only work as a pair."""
        router, wire, tokens = self.moe.router, self.moe.strategy.wire, Rows(*self.mine)
        out = torch.empty_like(tokens.x)
        router.combine(router.dispatch(wire.encode(tokens) if wire else tokens, self.tokens, out))

    def run_executor(self) -> Tensor:
        """With no other rank involved."""
        return self._execute(self._arrived, torch.empty_like(self.whole[0]))

    def slots(self) -> Tensor:
        """Collective: where the whole batch's tokens go, which under a placement is not their experts' ids."""
        if not is_balanced(self.layer.config):
            return self.whole[2]
        with self.factory.step(counts=[self.tokens] * self._ranks) as plan:
            mine = self.moe.expert_map(plan, *self.mine[1:])[1]
        return torch.tensor(self.factory.coordinator.exchange("the slots", mine.tolist())).flatten(0, 1)

    def layer_error(self) -> str | None:
        """Collective: how this rank's output is wrong, if it is."""
        with self.step():
            return self._error(self._layer_tests, lambda batch: self.moe(*batch))

    def executor_error(self) -> str | None:
        def run(batch: Batch) -> Tensor:
            return self._execute(self._received(batch), torch.full_like(batch[0], torch.nan))

        return self._error(self._executor_tests, run)

    def _error(self, verifier: Verifier, run: Callable[[Batch], Tensor]) -> str | None:
        outputs = [run(test.batch) for test in verifier.tests]
        return verifier.finding(self.moe.case, self.moe.strategy, outputs).failure

    @cached_property
    def _layer_tests(self) -> Verifier:
        tests = [TestBatch("irregular", self._my_part(self._irregular)), TestBatch("timed", self.mine)]
        return Verifier(self.layer, tests)

    @cached_property
    def _executor_tests(self) -> Verifier:
        tests = [TestBatch("irregular", self._irregular), TestBatch("timed", self.whole)]
        return Verifier(self.layer, tests, self.factory.local_experts)

    @cached_property
    def _irregular(self) -> Batch:
        """From the bucket's other end. With two batches in turn, no buffer already holds the right answer."""
        x, weights, ids = self.layer.batch(self._ranks * (self.tokens // 2 + 1))
        return x, weights, ids.int()

    def _my_part(self, batch: Batch) -> Batch:
        x, weights, ids = (part.chunk(self._ranks)[self.factory.coordinator.rank].clone() for part in batch)
        return x, weights, ids

    def _received(self, batch: Batch) -> Rows:
        wire = self.moe.strategy.wire
        return wire.decode(wire.encode(Rows(*batch))) if wire else Rows(*batch)

    def _execute(self, rows: Rows, out: Tensor) -> Tensor:
        if not self.factory.local_experts:
            return out.zero_()
        self.moe.executor.run(rows, out, self.tokens * self.layer.config.moe_k)
        return out
