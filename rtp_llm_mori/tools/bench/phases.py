"""Measuring one case on a built layer."""

from dataclasses import asdict
from functools import cache
from typing import Any

from torch import Tensor

from rtp_llm_mori.measure.roofline import Roofline, least_work, matrix_speedup
from rtp_llm_mori.measure.routing import RankLoad
from rtp_llm_mori.measure.timer import Lap, Timer
from rtp_llm_mori.measure.workload import Workload
from rtp_llm_mori.routers.base import Handle, Router
from rtp_llm_mori.spec.plan import make_plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.tools.bench.table import Measurement

_SECONDS = 0.2
_roofline = cache(Roofline.measure)


class _TimedRouter:
    """Stands in for the layer's router, so that the phases are timed in the layer's own chunk loop."""

    def __init__(self, router: Router, lap: Lap) -> None:
        self.case, self._router, self._lap = router.case, router, lap

    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> Handle:
        handle = self._router.dispatch(tokens, size, out)
        self._lap()
        return handle

    def combine(self, handle: Handle) -> None:
        self._lap()
        self._router.combine(handle)
        self._lap()


def measure(workload: Workload, timer: Timer) -> Measurement:
    """Collective."""
    moe, coordinator = workload.moe, workload.factory.coordinator
    router, case, wire = moe.router, moe.case, moe.strategy.wire

    def in_phases(lap: Lap) -> None:
        moe.router = _TimedRouter(router, lap)  # type: ignore[assignment]
        try:
            workload.run_layer()
        finally:
            moe.router = router

    with workload.step():
        whole, phased = timer.compare([lambda _: workload.run_layer(), in_phases], _SECONDS)
    # From the rank whose experts take longest: the others' combine includes waiting for it.
    by_rank = [[sum(stages[phase:-1:3]) for phase in range(3)] for stages in phased.stages_us]
    dispatch_us, experts_us, combine_us = max(by_rank, key=lambda phases: phases[1])

    share, roofline = RankLoad.of(workload.slots(), case.placement), _roofline(case.hardware.device, case.dtype)
    moved, flops = least_work(case, workload.layer.weights([0]), share)
    limits = [(roofline.least_us(moved, 0), "memory"), (roofline.least_us(0, flops, matrix_speedup(case)), "compute")]
    roofline_us, bound = max(coordinator.exchange("the roofline", max(limits)))
    rows, pairs, experts, busiest = zip(*coordinator.exchange("the routing", share), strict=True)

    tokens = Rows(*workload.mine)
    sent = wire.encode(tokens) if wire else tokens
    sent_bytes = sum(part[0].nbytes for part in sent if part is not None)
    plan = make_plan((workload.tokens,) * coordinator.size, case.config.max_tokens_per_rank)
    size = next(plan.each_round()).size
    parts = ((router, size), (moe.executor, size * case.config.moe_k))
    settings: dict[str, Any] = {knob: asdict(it) for part, load in parts for knob, it in part.settings(load).items()}
    return Measurement(
        total_us=whole.us,
        noise_us=whole.noise_us,
        dispatch_us=dispatch_us,
        experts_us=experts_us,
        combine_us=combine_us,
        roofline_us=roofline_us,
        bound=bound,
        dispatch_gbps=max(rows) * sent_bytes / dispatch_us / 1e3 if coordinator.size > 1 else None,
        combine_gbps=max(rows) * tokens.x[0].nbytes / combine_us / 1e3 if coordinator.size > 1 else None,
        router=type(router).__name__,
        executor=type(moe.executor).__name__,
        wire=wire.quantization.value if wire else "none",
        settings=settings,
        tuned=any(part.pinned(load) for part, load in parts),
        rounds=plan.rounds,
        busiest_rank_pairs=max(pairs),
        mean_rank_pairs=sum(pairs) / coordinator.size,
        active_experts=sum(experts),
        busiest_expert_tokens=max(busiest),
    )
