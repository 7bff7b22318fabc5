"""Searching one router's or executor's settings. Every rank makes the same calls and gets the same answers."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.measure.timer import Timer, Work
from rtp_llm_mori.measure.verify import first_failure
from rtp_llm_mori.measure.workload import Workload
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.spec.tunable import Knobs
from rtp_llm_mori.strategy.tuning_file import Timing
from rtp_llm_mori.tools.tune.precompile import affordable_workers, precompile
from rtp_llm_mori.utils.errors import describe

_log = logging.getLogger(__name__)

_COARSE_S, _FINAL_S = 0.005, 0.05  # for each candidate
_FINALISTS = 3


class Search:
    """Knob by knob: every candidate is checked and timed briefly, then the best few meet the default."""

    def __init__(
        self, part: Router | Executor, coordinator: Coordinator, timer: Timer, buckets: Sequence[int], budget_s: float
    ) -> None:
        self.part, self.counts = part, Counter[str]()
        self._coordinator, self._timer, self._seconds_left = coordinator, timer, budget_s
        self._is_router = isinstance(part, Router)
        # Rank 0's, since it has the most experts, and ranks with fewer might list others.
        with coordinator.all_or_none("listing candidates"):
            listed = [self._list(self.load(tokens)) for tokens in buckets] if coordinator.rank == 0 else None
        self._candidates: dict[int, dict[str, list[dict[str, Any]]]] = dict(
            zip(buckets, coordinator.exchange("the candidates", listed)[0], strict=True)
        )
        self._crashing: list[list[Any]] = []

    def load(self, tokens: int) -> int:
        return tokens if self._is_router else tokens * self.part.case.config.moe_k

    def compile_ahead(self, workers: int | None) -> None:
        """In at most half the budget, and the most promising of every bucket first."""
        lists = [[(knob, it) for it in each] for knobs in self._candidates.values() for knob, each in knobs.items()]
        jobs = list({repr(job): job for tier in zip_longest(*lists) for job in tier if job}.values())
        if not jobs or not isinstance(self.part, Executor):
            return
        case, began = self.part.case, time.monotonic()
        neighbours = min(case.ranks_per_node)  # they share a disk, and so the work
        mine = jobs[self._coordinator.rank % neighbours :: neighbours] if case.placement.local else []
        workers = affordable_workers(self.part) if workers is None else workers
        if workers and self._coordinator.rank == 0:
            _log.info(f"  compiling {len(jobs)} candidates in {workers} processes a rank")
        crashing = precompile(self.part, mine, workers, min(self._seconds_left, case.config.timeout_s) / 2)
        self._crashing = [list(job) for jobs in self._coordinator.exchange("compiling", crashing) for job in jobs]
        self._seconds_left -= time.monotonic() - began

    def best(self, workload: Workload) -> Knobs:
        """The settings that beat their defaults. A bucket gets an equal share of the time that is left."""
        began, share = time.monotonic(), self._seconds_left / len(self._candidates)
        knobs = self._candidates.pop(workload.tokens)
        chosen: Knobs = {}
        for number, (knob, (_, *settings)) in enumerate(knobs.items(), 1):
            deadline = began + share * number / len(knobs)
            coarse_timings: list[tuple[Timing, Knobs]] = []
            for setting in settings:
                if [knob, setting] in self._crashing:
                    self.counts["crashed or never finished compiling"] += 1
                elif any(self._coordinator.exchange("the clock", time.monotonic() > deadline)):
                    self.counts["not tried for lack of time"] += 1
                elif self._is_right(workload, trial := chosen | {knob: setting}):
                    coarse_timings.append((self._times(workload, [trial], _COARSE_S)[0], trial))
            if finalists := [
                trial for _, trial in sorted(coarse_timings, key=lambda coarse: coarse[0].us)[:_FINALISTS]
            ]:
                default, *finals = self._times(workload, [chosen, *finalists], _FINAL_S)
                timing, trial = min(zip(finals, finalists, strict=True), key=lambda final: final[0].us)
                chosen = trial if timing.beats(default) else chosen
        self.pin(workload.tokens, {})
        self._seconds_left -= time.monotonic() - began
        return chosen

    def pin(self, tokens: int, knobs: Knobs) -> None:
        self.part.pin(self.load(tokens), knobs)
        self.part.settings(self.load(tokens))  # so that the timed call finds them ready

    def _list(self, load: int) -> dict[str, list[dict[str, Any]]]:
        """Each knob's default, and then its other candidates."""
        return {
            knob: [asdict(it) for it in dict.fromkeys([default, *self.part.candidate_settings(knob, load)])]
            for knob, default in self.part.default_settings(load).items()
        }

    def _is_right(self, workload: Workload, trial: Knobs) -> bool:
        # Pinned first: a router must not run on some ranks and be refused on others.
        check = workload.layer_error if self._is_router else workload.executor_error
        failure = self._failure(lambda: self.pin(workload.tokens, trial)) or self._failure(check)
        self.counts["wrong or failing" if failure else "timed"] += 1
        if failure and self._coordinator.rank == 0:
            _log.info(f"  dropped at {workload.tokens} tokens: {trial}: {failure}")
        return not failure

    def _failure(self, attempt: Callable[[], str | None]) -> str | None:
        try:
            mine = attempt()
        except Exception as error:
            mine = " ".join(describe(error).split())[:200]
        return first_failure(self._coordinator.exchange("a candidate", mine))

    def _times(self, workload: Workload, trials: Sequence[Knobs], seconds: float) -> list[Timing]:
        run = workload.run_router if self._is_router else workload.run_executor
        works: list[Work] = [lambda _: run()] * len(trials)
        with workload.step():
            return self._timer.compare(works, seconds, lambda index: self.pin(workload.tokens, trials[index]))
