"""Builds a model's layers and owns what they share."""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from types import TracebackType

import torch

from rtp_llm_mori.comm.coordinator import ALONE, Coordinator, Group
from rtp_llm_mori.comm.step import Steps
from rtp_llm_mori.config import SHAPE_FIELDS, MoeConfig
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.formats import DENSE_FORMATS
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.layer.tensor_parallel import Gather, TpGroup
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.spec.activation import Activation
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec, probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.strategy.select import Strategy, check_libraries
from rtp_llm_mori.strategy.tuned import Tuned
from rtp_llm_mori.weights import ExpertWeights

_log = logging.getLogger(__name__)
_MAY_DIFFER = ("timeout_s", "tuning_file")


class FusedMoeFactory:
    """One for each model. Every rank of `group` builds it, and calls its methods, in the same order.

    `group` defaults to the whole torch.distributed job, if there is one; `ALONE` is this rank by itself.
    `tp_gather` is the host's own all-gather over its tensor-parallel group, where only that can be captured.
    """

    def __init__(self, config: MoeConfig, group: Group = None, *, tp_gather: Gather | None = None) -> None:
        self.config = config = config.replace()  # a copy, so that later edits change nothing
        self.coordinator = coordinator = Coordinator(group, config.timeout_s)
        self.placement = Placement(config.expert_num, coordinator.size, coordinator.rank)
        self.layers: list[FusedMoe] = []
        self._routers: dict[tuple[object, ...], Router] = {}
        self._tp: TpGroup | None = None
        self._tp_gather = tp_gather

        coordinator.agree("the configuration", {k: v for k, v in config.to_dict().items() if k not in _MAY_DIFFER})
        _check_shape(config)
        if coordinator.size % config.tp_size:
            raise ValueError(f"tp_size is {config.tp_size}; it must divide the number of ranks, {coordinator.size}")
        if config.partial_sums:
            if config.tp_size not in (1, coordinator.size):
                raise ValueError(
                    f"tp_size is {config.tp_size}, and partial_sums needs the same tokens on all {coordinator.size} "
                    "ranks; turn it off"
                )
            config.tp_size = 1  # every rank runs all the tokens, and not a slice
        self._steps = Steps(config, coordinator)
        with coordinator.all_or_none("the libraries"):
            check_libraries(config)
        self._tuned = Tuned.read(config, coordinator)
        hosts = coordinator.exchange("the topology", socket.gethostname())
        self._ranks_per_node = tuple(len(list(ranks)) for _, ranks in groupby(hosts))
        if config.fake_balance_expert and coordinator.rank == 0:
            _log.warning("fake_balance_expert is on: routing is replaced, so the model's output is meaningless")

    @property
    def local_experts(self) -> list[int]:
        """This rank's global ids, in the order that `create` takes their weights."""
        return list(self.placement.local)

    def create(self, weights: ExpertWeights) -> FusedMoe:
        """The next layer, on the weights' device."""
        with self._steps.one_thread:
            return self._create(weights)

    def _create(self, weights: ExpertWeights) -> FusedMoe:
        index = len(self.layers)
        with self.coordinator.all_or_none(f"checking layer {index}"):
            weights = _checked(weights, self.config, self.placement)
            case = self.case(weights)
            choice = self._tuned.choose(case)
        strategy = choice.strategy
        kind = {"format": case.format.name, "activation dtype": str(case.dtype), "biases": case.has_bias}
        chosen = {"device": case.hardware.arch, "strategy": str(strategy), "tuned token buckets": choice.buckets}
        self.coordinator.agree(f"layer {index}'s kind", {**kind, **chosen})
        error_flags = self._steps.error_flags(case.hardware.device)
        with torch.cuda.device_of(weights.gate_up), self.coordinator.all_or_none(f"building layer {index}"):
            router = self._router(case, strategy, error_flags)
            executor = strategy.executor(case, weights, error_flags)
            choice.apply(router, executor)
            layer = FusedMoe(index, strategy, router, executor, self._steps, self._tp)
        if self.coordinator.rank == 0 and all(
            (it.strategy, it.case.format) != (strategy, case.format) for it in self.layers
        ):
            level = logging.WARNING if choice.path and not choice.entries else logging.INFO
            where = f"{self.coordinator.size} x {case.hardware.name}"
            _log.log(level, f"{case.format.name} experts on {where}: {choice.explain()}")
        self.layers.append(layer)
        return layer

    @contextmanager
    def step(self, num_tokens: int | None = None, *, counts: Sequence[int] | None = None) -> Iterator[Plan]:
        """Agree once for a whole forward pass. With every rank's `counts` known, nothing is exchanged."""
        with self._steps.running(self._steps.open_step(num_tokens, counts)) as plan:
            yield plan

    @property
    def in_step(self) -> bool:
        return self._steps.plan is not None

    def idle(self, layers: Sequence[FusedMoe] | None = None) -> None:
        """Serve the other ranks' tokens in the open step, through `layers` in order, or else through all."""
        if (plan := self._steps.plan) is None:
            raise RuntimeError("no step is open; call idle() inside `with factory.step(0):`, or call drain()")
        if plan.rounds:
            for layer in self.layers if layers is None else layers:
                layer.idle()

    def drain(self) -> None:
        """Serve the other ranks' steps, each through all layers in order, until all are draining."""
        with self._steps.one_thread:
            while plan := self._steps.plan_for_others():
                with self._steps.running(plan):
                    self.idle()

    def warmup(self) -> None:
        for layer in self.layers:
            layer.warmup()

    def close(self) -> None:
        """Wait for the other ranks, raise any error not yet reported, and free what the layers share."""
        if self.coordinator.ended:
            return
        with self._steps.one_thread:
            try:
                if self.layers and (device := self.layers[0].case.hardware.device).type == "cuda":
                    torch.cuda.synchronize(device)
                self._steps.finish()
            except BaseException as error:
                self._steps.abandon(error)
                raise
            for router in self._routers.values():
                router.close()
            self.coordinator.close("it was closed")

    def __enter__(self) -> "FusedMoeFactory":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._steps.abandon(error)

    def case(self, weights: ExpertWeights) -> LayerSpec:
        """What the strategy for a layer with these weights is chosen by."""
        device = weights.gate_up.device
        if self.layers and device != (first := self.layers[0].case.hardware.device):
            raise ValueError(f"these weights are on {device} and earlier layers on {first}; a rank has one device")
        return _layer_spec(weights, self.config, self.placement, self._ranks_per_node)

    def _router(self, case: LayerSpec, strategy: Strategy, error_flags: ErrorFlags) -> Router:
        """Layers share a router wherever their tokens look alike."""
        device, tp_size = case.hardware.device, self.config.tp_size
        wire = strategy.wire.quantization if strategy.wire else None
        key = (strategy.router, case.dtype, wire)
        if key not in self._routers:
            self._routers[key] = strategy.router(case, self.coordinator, error_flags, wire)
        if tp_size > 1:
            self._tp = self._tp or TpGroup(case, self.coordinator, error_flags, self._tp_gather)
            self._tp.prepare(case)
        if self._routers[key].can_stall:
            self._steps.watch(device)
        return self._routers[key]


def build_executor(config: MoeConfig, weights: ExpertWeights, *, ep_size: int = 1, rank: int = 0) -> Executor:
    """The executor that `rank` of `ep_size` would get for its experts, for a host that moves tokens itself.

    No other rank takes part. Call `run` on it, and `error_flags.take()` for the errors that a GPU found.
    """
    _check_shape(config)
    if not 0 <= rank < min(ep_size, config.expert_num):
        raise ValueError(f"rank is {rank}; it must be from 0 and below both ep_size ({ep_size}) and expert_num")
    config = config.replace(router="auto", use_mori_ep=False)
    check_libraries(config)
    placement = Placement(config.expert_num, ep_size, rank)
    weights = _checked(weights, config, placement)
    case = _layer_spec(weights, config, placement, (ep_size,))
    choice = Tuned.read(config, Coordinator(ALONE, config.timeout_s)).choose(case)
    with torch.cuda.device_of(weights.gate_up):
        executor = choice.strategy.executor(case, weights, ErrorFlags(case.hardware.device, config.expert_num))
        choice.apply(None, executor)
    return executor


def _check_shape(config: MoeConfig) -> None:
    if missing := [name for name in SHAPE_FIELDS if not getattr(config, name)]:
        raise ValueError(f"MoeConfig needs {', '.join(missing)} to build layers")


def _checked(weights: ExpertWeights, config: MoeConfig, placement: Placement) -> ExpertWeights:
    gated = Activation.of(config).gated
    return weights.checked(len(placement.local), config.hidden_size, config.intermediate_size, gated)


def _layer_spec(
    weights: ExpertWeights, config: MoeConfig, placement: Placement, ranks_per_node: tuple[int, ...]
) -> LayerSpec:
    stored, asked = weights.gate_up.dtype, config.activation_dtype
    usual = stored if stored in DENSE_FORMATS else torch.bfloat16
    dtype = usual if asked == "auto" else getattr(torch, asked)
    if stored in DENSE_FORMATS and dtype != stored:
        raise ValueError(f"the weights are {stored} and activation_dtype is {asked}; convert the weights")
    hardware = probe(weights.gate_up.device)
    return LayerSpec(config, hardware, placement, weights.format, dtype, weights.has_bias, ranks_per_node)
