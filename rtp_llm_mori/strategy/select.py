"""Choosing a router and an executor, with the reason for every one passed over."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any, NamedTuple

from rtp_llm_mori.config import MoeConfig, source_of
from rtp_llm_mori.executors.aiter import AITER_EXECUTORS
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.executors.triton import TritonExperts
from rtp_llm_mori.formats import FORMATS_BY_NAME, MXFP4, Format
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.routers.distributed import TorchDistributedRouter
from rtp_llm_mori.routers.local import LocalRouter
from rtp_llm_mori.routers.mori import MoriEpInternodeRouter, MoriEpIntranodeRouter, MoriEpLowLatencyRouter, why_unusable
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.plugins import plugins
from rtp_llm_mori.utils.errors import describe
from rtp_llm_mori.utils.versions import require
from rtp_llm_mori.wire import Wire

_KINDS = ("router", "executor")
# Best first. Those that other packages add come before these.
ROUTERS: tuple[type[Router], ...] = (
    LocalRouter,
    MoriEpIntranodeRouter,
    MoriEpInternodeRouter,
    MoriEpLowLatencyRouter,
    TorchDistributedRouter,
)
EXECUTORS: tuple[type[Executor], ...] = (
    *AITER_EXECUTORS,
    TritonExperts,
    TorchExperts,
)
# What RTP-LLM calls a router on weights of these formats. The first row that fits counts.
_MORI_NORMAL = (MoriEpIntranodeRouter, MoriEpInternodeRouter)
NAMES: tuple[tuple[str, tuple[type[Router], ...], tuple[Format, ...]], ...] = (
    ("MoriEpFp4Strategy", _MORI_NORMAL, (MXFP4,)),
    ("RocmEpNormalStrategy", _MORI_NORMAL, tuple(FORMATS_BY_NAME.values())),
    ("RocmEpLowLatencyStrategy", (MoriEpLowLatencyRouter,), tuple(FORMATS_BY_NAME.values())),
)


@dataclass(frozen=True)
class Strategy:
    name: str | None  # RTP-LLM's, where it has one
    router: type[Router]
    executor: type[Executor]
    wire: Wire | None
    refusals: tuple[str, ...]  # from those that would have been preferred

    def __str__(self) -> str:
        wire = f", sending {self.wire.quantization.value}" if self.wire else ""
        return f"{self.router.__name__} + {self.executor.__name__}{wire}"

    @property
    def pair(self) -> tuple[str, str]:
        return self.router.name.lower(), self.executor.name.lower()

    @property
    def title(self) -> str:
        return f"{self.name} ({self})" if self.name else str(self)

    def explain(self) -> str:
        return "\n  ".join([self.title, *self.refusals])


class Candidate(NamedTuple):
    kind: str  # "router" or "executor", which is also the option that asks for one by name
    part: Any  # the class
    refusal: str | None


def candidates(case: LayerSpec) -> list[Candidate]:
    """Every router and then every executor, best first, each with its reason if it declines."""
    found = [Candidate("router", router, _router_refusal(router, case)) for router in _parts("router")]
    executors = _parts("executor")
    found += [Candidate("executor", it, _executor_refusal(it, case)) for it in executors if case.format in it.formats]
    for each in executors:  # of those that share a name, one answers
        if not any(other.kind == "executor" and other.part.name == each.name for other in found):
            found.append(Candidate("executor", each, f"{each.name} does not run {case.format.name} weights."))
    return found


def check_libraries(config: MoeConfig) -> None:
    """What can be refused before any weight is read."""
    require("torch", "2.9", "rtp_llm_mori")
    for kind in _KINDS:
        asked, names = getattr(config, kind), dict.fromkeys(["auto", *(part.name.lower() for part in _parts(kind))])
        if asked.lower() not in names:
            unknown = f"{source_of(config, kind)} is {asked!r}; choose one of {', '.join(names)}"
            raise ValueError("\n  ".join([unknown, *plugins(kind).failures]))
    if config.use_mori_ep and config.partial_sums:
        raise ValueError(
            f"{source_of(config, 'use_mori_ep')} is on, and with partial_sums no token travels; turn one off"
        )
    if config.use_mori_ep and (reason := why_unusable()):
        raise ValueError(f"{source_of(config, 'use_mori_ep')} is on, and MoRI cannot run here. {reason}")


def choose(case: LayerSpec) -> Strategy:
    """The first router and the first executor that accept."""
    chosen, refusals = [], []
    for kind, allowed in zip(_KINDS, _allowed(case), strict=True):
        passed_over = list(takewhile(lambda each: each.refusal is not None, allowed))
        reasons = [f"{each.part.__name__} declines: {each.refusal}" for each in passed_over]
        if len(passed_over) == len(allowed):
            asked = getattr(case.config, kind)
            if asked.lower() != "auto":
                reasons.append(f"{source_of(case.config, kind)} is {asked!r}, so no other was tried.")
            raise ValueError("\n  ".join([f"no {kind} can run this layer:", *reasons]))
        chosen.append(allowed[len(passed_over)].part)
        refusals += reasons
    return _paired(case, chosen[0], chosen[1], tuple(refusals))


def usable_strategies(case: LayerSpec) -> list[Strategy]:
    """All that the options allow, best first."""
    strategies = []
    for router, executor in product(*_allowed(case)):
        if router.refusal is None and executor.refusal is None:
            with suppress(ValueError):  # it does not fit the card
                strategies.append(_paired(case, router.part, executor.part, ()))
    return strategies


def runnable_cases(case: LayerSpec) -> list[LayerSpec]:
    """One for each pair that would run if asked for by name, which more accept than would be chosen."""
    names = dict.fromkeys((router.part.name, executor.part.name) for router, executor in product(*_allowed(case)))
    named = (replace(case, config=case.config.replace(router=router, executor=executor)) for router, executor in names)
    return list(filter(usable_strategies, named))


def _parts(kind: str) -> tuple[Any, ...]:
    return (*plugins(kind).loaded, *(ROUTERS if kind == "router" else EXECUTORS))


def _allowed(case: LayerSpec) -> list[list[Candidate]]:
    """The routers, and the executors, that the options of those names leave."""
    found, asked = candidates(case), {kind: getattr(case.config, kind).lower() for kind in _KINDS}
    return [
        [it for it in found if it.kind == kind and asked[kind] in ("auto", it.part.name.lower())] for kind in _KINDS
    ]


def _router_refusal(router: type[Router], case: LayerSpec) -> str | None:
    config = case.config
    if config.partial_sums and not issubclass(router, LocalRouter):
        return "partial_sums is on, so no token travels."
    for option in (other.asked_for_by for other in _parts("router")):
        if option and option != router.asked_for_by and getattr(config, option):
            return f"{source_of(config, option)} asks for another router."
    is_named = config.router.lower() == router.name.lower()
    if router.asked_for_by and not getattr(config, router.asked_for_by) and not is_named:
        return f"{router.asked_for_by} is off."
    return _declines("router", router, case)


def _executor_refusal(executor: type[Executor], case: LayerSpec) -> str | None:
    if case.activation.kind not in executor.activations:
        return f"{executor.name} does not run the activation {case.activation.kind}."
    return _declines("executor", executor, case)


def _declines(kind: str, part: type[Router | Executor], case: LayerSpec) -> str | None:
    """Another package's fault stops only what asks for it."""
    try:
        return part.declines(case)
    except Exception as error:
        if part not in plugins(kind).loaded:
            raise
        return f"It is broken: {part.__module__}.{part.__name__}.declines raised {describe(error)}"


def _paired(case: LayerSpec, router: type[Router], executor: type[Executor], refusals: tuple[str, ...]) -> Strategy:
    needed, card = router.buffer_bytes(case) + executor.scratch_bytes(case), case.hardware.memory
    if card and needed > card:
        raise ValueError(
            f"{source_of(case.config, 'max_tokens_per_rank')} {case.config.max_tokens_per_rank} on "
            f"{case.placement.ep_size} ranks needs {needed / 2**30:.1f} GiB of buffers, and the card has "
            f"{card / 2**30:.1f} GiB; lower it"
        )
    wire = Wire.choose(case, executor.input_quantization(case))
    name = next((name for name, routers, formats in NAMES if router in routers and case.format in formats), None)
    return Strategy(name, router, executor, wire, refusals)
