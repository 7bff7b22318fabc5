"""Tuning every router and executor that can run a layer, and recording the results."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.memory import is_out_of_memory
from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.measure.routing import USUAL_SKEW, RecordedLoad
from rtp_llm_mori.measure.timer import Timer, Work
from rtp_llm_mori.measure.verify import first_failure
from rtp_llm_mori.measure.workload import Workload
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.tunable import Knobs
from rtp_llm_mori.strategy.select import Strategy, choose, usable_strategies
from rtp_llm_mori.strategy.tuning_file import Entry, key_of
from rtp_llm_mori.tools.tune.results import Results
from rtp_llm_mori.tools.tune.search import Search
from rtp_llm_mori.utils.errors import PeerError, describe
from rtp_llm_mori.utils.versions import kernel_libraries

_log = logging.getLogger(__name__)

_SEARCH_SEED, _VALIDATION_SEED = 1, 2  # settings must also win on a batch that they were not chosen for
_VALIDATION_S = 0.1


class _NotSaved(OSError):
    """It ends the run, unlike one strategy's failure."""


class SearchOptions(NamedTuple):
    budget_s: float  # for each router and each executor
    workers: int | None
    load: RecordedLoad | None


class Tuner:
    """Every rank runs it, and rank 0 has the `results`."""

    def __init__(self, problem: Problem, device: torch.device, results: Results | None, options: SearchOptions) -> None:
        self.layer, self.results, self.options = problem.layer(device), results, options
        self._routing, self._load_name = options.load or USUAL_SKEW, str(options.load or "")
        self._searched: dict[tuple[object, ...], dict[int, Knobs]] = {}

    def run(self, buckets: Sequence[int]) -> list[Entry]:
        """On rank 0, the file's entries for this layer and machine."""
        with FusedMoeFactory(self.layer.config) as factory:
            coordinator = factory.coordinator
            with coordinator.all_or_none("preparing to tune"):
                case = factory.case(self.layer.weights([]))
                strategies = _candidates(case)
            facts = {"the usable routers and executors": [str(strategy) for strategy in strategies]}
            coordinator.agree("what to tune", facts | key_of(case) | kernel_libraries())
            for strategy in strategies:
                done = [
                    entry.tokens
                    for entry in self._fitting(case)
                    if (entry.pair, entry.load) == (strategy.pair, self._load_name)
                ]
                missing = coordinator.exchange("the work left", [tokens for tokens in buckets if tokens not in done])[0]
                _log_once(
                    coordinator, f"{strategy}: {'tuning' if missing else 'already tuned; pass --again to repeat it'}"
                )
                if missing and (
                    failure := first_failure(coordinator.exchange("a strategy", self._try(strategy, missing)))
                ):
                    _log_once(coordinator, f"  it cannot be tuned: {failure}")
        return self._fitting(case)

    def _fitting(self, case: LayerSpec) -> list[Entry]:
        return self.results.fitting(case) if self.results else []

    def _try(self, strategy: Strategy, buckets: Sequence[int]) -> str | None:
        """Each has a factory of its own, so its buffers are freed before the next one's are made."""
        router, executor = strategy.pair
        try:
            with FusedMoeFactory(self.layer.config.replace(router=router, executor=executor)) as factory:
                factory.create(self.layer.weights(factory.local_experts))
                self._tune(factory, buckets)
        except _NotSaved:
            raise
        except Exception as error:
            # These name their cause.
            if not (isinstance(error, ValueError | OSError | PeerError) or is_out_of_memory(describe(error))):
                _log.exception(f"  {strategy} failed")
            return describe(error)
        return None

    def _tune(self, factory: FusedMoeFactory, buckets: Sequence[int]) -> None:
        (moe,), coordinator, device = factory.layers, factory.coordinator, self.layer.device
        timer = Timer(device, coordinator, graph=device.type == "cuda" and moe.executor.capturable)
        wire = moe.strategy.wire and moe.strategy.wire.quantization
        # A part's settings are searched once, whatever it is paired with.
        found = [self._searched.setdefault(key, {}) for key in ((type(moe.router), wire), (type(moe.executor),))]
        parts: tuple[Router | Executor, ...] = (moe.router, moe.executor)
        searches = [
            Search(
                part, coordinator, timer, [tokens for tokens in buckets if tokens not in known], self.options.budget_s
            )
            for part, known in zip(parts, found, strict=True)
        ]
        searches[1].compile_ahead(self.options.workers)
        entry_at = partial(Entry, key_of(moe.case), kernel_libraries(), load=self._load_name)
        for tokens in buckets:
            entry = entry_at(tokens, *moe.strategy.pair, wrong="not measured")
            validation = Workload(factory, self.layer, tokens, self._routing, _VALIDATION_SEED)
            if wrong := first_failure(coordinator.exchange("the defaults", validation.layer_error())):
                self._record(coordinator, replace(entry, wrong=wrong))
                continue
            workload = Workload(factory, self.layer, tokens, self._routing, _SEARCH_SEED)
            for search, known in zip(searches, found, strict=True):
                if tokens not in known:
                    known[tokens] = search.best(workload)
            self._record(
                coordinator, _validated(entry, validation, timer, searches, [known[tokens] for known in found])
            )
        for search in searches:
            if counts := [f"{count} {outcome}" for outcome, count in search.counts.items()]:
                _log_once(coordinator, f"  {search.part.name}'s candidates: {', '.join(counts)}")

    def _record(self, coordinator: Coordinator, entry: Entry) -> None:
        result = f"wrong: {entry.wrong}" if entry.wrong else f"{entry.us:.1f} us, from {entry.default_us:.1f}"
        _log_once(coordinator, f"  {entry.tokens} tokens: {result}")
        failure = None
        try:
            if self.results:
                self.results.add(entry)
        except OSError as error:
            failure = str(error)
        if failure := coordinator.exchange("writing the tuning file", failure)[0]:
            raise _NotSaved(failure)


def _candidates(case: LayerSpec) -> list[Strategy]:
    """MoRI takes part even with its switch off, so that the user learns whether to turn it on."""
    with_mori = usable_strategies(replace(case, config=case.config.replace(use_mori_ep=True)))
    strategies = list({strategy.pair: strategy for strategy in (*usable_strategies(case), *with_mori)}.values())
    if case.hardware.device.type == "cuda":
        # A server replays graphs, and eager times cannot be held against theirs.
        strategies = [strategy for strategy in strategies if strategy.executor.capturable] or strategies
    return strategies or [choose(case)]  # which raises, with every reason


def _validated(
    entry: Entry, validation: Workload, timer: Timer, searches: Sequence[Search], winners: list[Knobs]
) -> Entry:
    """The winners stay only if the whole layer is right with them, and faster than with the defaults."""
    coordinator, defaults = validation.factory.coordinator, list[Knobs]([{}, {}])

    def pin(trial: list[Knobs]) -> None:
        for search, knobs in zip(searches, trial, strict=True):
            search.pin(validation.tokens, knobs)

    pin(winners)
    trials = [defaults]
    if any(winners) and not any(coordinator.exchange("the winners", validation.layer_error())):
        trials.append(winners)
    works: list[Work] = [lambda _: validation.run_layer()] * len(trials)
    with validation.step():
        timings = timer.compare(works, _VALIDATION_S, lambda index: pin(trials[index]))
    pin(defaults)
    timing, (router, executor) = min(zip(timings, trials, strict=True), key=lambda each: each[0].us)
    us, noise_us, default_us = (round(it, 2) for it in (timing.us, timing.noise_us, timings[0].us))
    measured = replace(entry, us=us, noise_us=noise_us, default_us=default_us, timing=timer.mode, wrong=None)
    return replace(measured, router_settings=router, executor_settings=executor)


def _log_once(coordinator: Coordinator, text: str) -> None:
    if coordinator.rank == 0:
        _log.info(text)
