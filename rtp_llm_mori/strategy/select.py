"""Choosing a router and an executor, with the reason for every one passed over."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from itertools import product
from typing import Any, TypeVar

from rtp_llm_mori.config import MoeConfig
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
from rtp_llm_mori.wire import Wire

Part = TypeVar("Part", type[Router], type[Executor])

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
        return self.router.name, self.executor.name

    @property
    def title(self) -> str:
        return f"{self.name} ({self})" if self.name else str(self)

    def explain(self) -> str:
        return "\n  ".join([self.title, *self.refusals])


def check_libraries(config: MoeConfig) -> None:
    """What can be refused before any weight is read."""
    for kind, asked, own in (("router", config.router, ROUTERS), ("executor", config.executor, EXECUTORS)):
        names = dict.fromkeys(["auto", *(part.name for part in (*_plugins(f"{kind}s"), *own))])
        if asked.lower() not in names:
            raise ValueError(f"{kind} is {asked!r}; choose one of {', '.join(names)}")
    if config.use_mori_ep and (reason := why_unusable()):
        raise ValueError(f"use_mori_ep is on, and MoRI cannot run here. {reason}")


def choose(case: LayerSpec) -> Strategy:
    router, router_refusals = _first("router", case.config.router, router_verdicts(case))
    executor, executor_refusals = _first("executor", case.config.executor, executor_verdicts(case))
    return _paired(case, router, executor, (*router_refusals, *executor_refusals))


def usable_strategies(case: LayerSpec) -> list[Strategy]:
    """All that the options allow, best first."""
    routers = _accepting(case.config.router, router_verdicts(case))
    strategies = []
    for router, executor in product(routers, _accepting(case.config.executor, executor_verdicts(case))):
        with suppress(ValueError):  # it does not fit the card
            strategies.append(_paired(case, router, executor, ()))
    return strategies


def runnable_cases(case: LayerSpec) -> list[LayerSpec]:
    """One for each pair that would run if asked for by name, which more accept than would be chosen."""
    config = case.config
    routers, executors = (
        _allowed(config.router, router_verdicts(case)),
        _allowed(config.executor, executor_verdicts(case)),
    )
    names = dict.fromkeys((router.name, executor.name) for router, executor in product(routers, executors))
    named = (replace(case, config=config.replace(router=router, executor=executor)) for router, executor in names)
    return list(filter(usable_strategies, named))


def _allowed(asked: str, verdicts: dict[Part, str | None]) -> dict[Part, str | None]:
    return {part: reason for part, reason in verdicts.items() if asked.lower() in ("auto", part.name)}


def _accepting(asked: str, verdicts: dict[Part, str | None]) -> list[Part]:
    return [part for part, reason in _allowed(asked, verdicts).items() if reason is None]


def _paired(case: LayerSpec, router: type[Router], executor: type[Executor], refusals: tuple[str, ...]) -> Strategy:
    needed, card = router.buffer_bytes(case) + executor.scratch_bytes(case), case.hardware.memory
    if card and needed > card:
        raise ValueError(
            f"max_tokens_per_rank {case.config.max_tokens_per_rank} on {case.placement.ep_size} ranks needs "
            f"{needed / 2**30:.1f} GiB of buffers, and the card has {card / 2**30:.1f} GiB; lower it"
        )
    wire = Wire.choose(case, executor.input_quantization(case))
    name = next((name for name, routers, formats in NAMES if router in routers and case.format in formats), None)
    return Strategy(name, router, executor, wire, refusals)


def router_verdicts(case: LayerSpec) -> dict[type[Router], str | None]:
    """Every router, best first, with its reason if it declines."""

    def verdict(router: type[Router]) -> str | None:
        if case.config.use_mori_ep and not router.is_mori:
            return "use_mori_ep asks for MoRI."
        if router.is_mori and not case.config.use_mori_ep and case.config.router.lower() != router.name:
            return "use_mori_ep is off."
        return router.declines(case)

    return {router: verdict(router) for router in (*_plugins("routers"), *ROUTERS)}


def executor_verdicts(case: LayerSpec) -> dict[type[Executor], str | None]:
    """Every executor, best first, with its reason if it declines. Of those that share a name, one answers."""
    every = (*_plugins("executors"), *EXECUTORS)
    verdicts = {executor: executor.declines(case) for executor in every if case.format in executor.formats}
    for executor in every:
        if all(executor.name != other.name for other in verdicts):
            verdicts[executor] = f"{executor.name} does not run {case.format.name} weights."
    return verdicts


@cache
def _plugins(kind: str) -> tuple[Any, ...]:
    return tuple(entry.load() for entry in sorted(entry_points(group=f"rtp_llm_mori.{kind}"), key=lambda e: e.name))


def _first(kind: str, asked: str, verdicts: dict[Part, str | None]) -> tuple[Part, list[str]]:
    refusals: list[str] = []
    for part, reason in _allowed(asked, verdicts).items():
        if reason is None:
            return part, refusals
        refusals.append(f"{part.__name__} declines: {reason}")
    raise ValueError("\n  ".join([f"no {kind} can run this layer:", *refusals]))
