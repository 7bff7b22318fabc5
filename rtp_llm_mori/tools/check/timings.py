"""Timing a pair that passed, so that one report from a card says which executor should come first there."""

from dataclasses import dataclass

from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.routing import USUAL_SKEW
from rtp_llm_mori.measure.timer import Timer
from rtp_llm_mori.measure.verify import first_failure
from rtp_llm_mori.measure.workload import Workload
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import choose
from rtp_llm_mori.tools.check.outcome import from_all_ranks
from rtp_llm_mori.tools.check.trials import random_layer
from rtp_llm_mori.utils.errors import describe

DECODE_TOKENS = 16
PREFILL_TOKENS = {"cpu": 64, "cuda": 2048}


@dataclass(frozen=True)
class PairTiming:
    format: str
    strategy: str
    phase: str  # decode or prefill
    tokens: int  # on each rank
    timing: str | None = None  # graph or eager; the two cannot be compared
    total_us: float | None = None
    noise_us: float | None = None
    experts_us: float | None = None
    failure: str | None = None


def time_pair(case: LayerSpec) -> list[PairTiming]:
    """Collective. Each size is checked first, and a wrong result or an exception takes the place of its time."""
    layer, device, capacity = random_layer(case), case.hardware.device, case.config.max_tokens_per_rank
    sizes = {"decode": min(DECODE_TOKENS, capacity), "prefill": min(PREFILL_TOKENS[device.type], capacity)}
    labels = [(case.format.name, str(choose(case)), phase, tokens) for phase, tokens in sizes.items()]
    timings, failure = [], None
    try:
        with FusedMoeFactory(case.config) as factory:
            moe = factory.create(layer.weights(factory.local_experts))
            timer = Timer(device, factory.coordinator, graph=device.type == "cuda" and moe.executor.capturable)
            timings = [_timed(label, Workload(factory, layer, label[3], USUAL_SKEW, seed=0), timer) for label in labels]
    except Exception as error:
        failure = describe(error)
    if failure := first_failure(from_all_ranks(failure)):
        return [PairTiming(*label, failure=failure) for label in labels]
    return timings


def _timed(label: tuple[str, str, str, int], workload: Workload, timer: Timer) -> PairTiming:
    if wrong := first_failure(workload.factory.coordinator.exchange("the result", workload.layer_error())):
        return PairTiming(*label, failure=wrong)
    with workload.step():
        whole, experts = timer.compare([lambda _: workload.run_layer(), lambda _: workload.run_executor()])
    return PairTiming(*label, timer.mode, round(whole.us, 1), round(whole.noise_us, 1), round(experts.us, 1))
