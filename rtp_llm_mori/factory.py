"""Builds a model's layers and owns what they share."""

import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from numbers import Integral
from types import TracebackType

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.comm.communicator import is_capturing
from rtp_llm_mori.comm.coordinator import Coordinator, Group
from rtp_llm_mori.comm.heartbeat import with_heartbeat
from rtp_llm_mori.comm.step import Steps
from rtp_llm_mori.config import SHAPE_FIELDS, MoeConfig
from rtp_llm_mori.formats import DENSE_FORMATS
from rtp_llm_mori.layer.expert_map import ExpertMap, RealRows
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.layer.shared_expert import append_shared, with_shared_slot
from rtp_llm_mori.layer.tensor_parallel import Gather, TpGroup
from rtp_llm_mori.rebalance import Balancer
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.routers.local import LocalRouter
from rtp_llm_mori.spec.activation import Activation
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec, probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.strategy.select import Strategy, check_libraries
from rtp_llm_mori.strategy.tuned import Tuned
from rtp_llm_mori.weights import ExpertWeights

_log = logging.getLogger(__name__)
_MAY_DIFFER = ("timeout_s", "tuning_file", "placement_file", "save_load_file")
_MOST_LAYERS = 2**10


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
        self.call_order: list[FusedMoe] | None = None  # the layers of one pass, where that is not each once in order
        self._routers: dict[tuple[object, ...], Router] = {}
        self._tp: TpGroup | None = None
        self._tp_gather = tp_gather
        self._real_rows: RealRows | None = None

        settings = {name: value for name, value in config.to_dict().items() if name not in _MAY_DIFFER}
        coordinator.agree(
            "the configuration", settings | {"whether save_load_file is set": bool(config.save_load_file)}
        )
        check_shape(config)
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
        self._balancer = Balancer(config, coordinator, self._ranks_per_node, self.layers)
        if config.fake_balance_expert and coordinator.rank == 0:
            _log.warning("fake_balance_expert is on: routing is replaced, so the model's output is meaningless")

    @property
    def local_experts(self) -> list[int]:
        """This rank's global ids, in the order that `create` takes their weights."""
        return list(self.placement.local)

    def create(
        self, weights: ExpertWeights, layer: int | None = None, shared: ExpertWeights | None = None,
        *, swiglu_limit: float | None = None, intermediate_size: int | None = None,
    ) -> FusedMoe:  # fmt: skip
        """The next layer, on the weights' device, with its experts moved to where the placement has them.

        `layer` is the model's own number for it, by default one more than the last. `shared` is one expert
        that every token uses. The keywords overrule the config for this layer.
        """
        given = {"swiglu_limit": swiglu_limit, "intermediate_size": intermediate_size}
        with self._steps.one_thread:
            return self._create(weights, layer, shared, {name: it for name, it in given.items() if it is not None})

    def _create(
        self, weights: ExpertWeights, number: int | None, shared: ExpertWeights | None, own: dict[str, float]
    ) -> FusedMoe:
        index, mover = len(self.layers), self._balancer.mover
        with with_heartbeat(self.coordinator, f"checking layer {index}"):  # importing AITER compiles
            number, config = self._layer_number(number), self.config.replace(**own)
            weights = checked_weights(weights, config, self.placement)
            case = self.case(weights, config)
            if shared is not None:
                case = with_shared_slot(case, weights, shared := checked_weights(shared, config, Placement(1)))
            choice = self._tuned.choose(case)
        strategy, device = choice.strategy, case.hardware.device
        kind = {"format": case.format.name, "activation dtype": str(case.dtype), "biases": case.has_bias}
        given = {"layer": number, "a shared expert": shared is not None, "the layer's own options": own}
        chosen = {"device": case.hardware.arch, "strategy": str(strategy), "tuned token buckets": choice.buckets}
        self.coordinator.agree(f"layer {index}'s kind", {**kind, **given, **chosen})
        error_flags, replicas = self._steps.error_flags(device), self._balancer.first_replicas(number)
        self._real_rows = self._real_rows or RealRows(device)
        weights = mover.place(weights, replicas)
        with torch.cuda.device_of(weights.gate_up), self.coordinator.all_or_none(f"building layer {index}"):
            router = self._router(case, strategy, error_flags)
            executor = strategy.executor(case, append_shared(weights, shared) if shared else weights, error_flags)
            choice.apply(router, executor)
            expert_map = ExpertMap(case, replicas, self._real_rows, error_flags)
            if type(router) is LocalRouter:
                expert_map.leave_counting_to(executor)
            layer = FusedMoe(index, number, strategy, router, executor, expert_map, self._steps, self._tp)
        if config.rebalance_steps:
            mover.movable(layer)
        if self.coordinator.rank == 0 and all(
            (it.strategy, it.case.format) != (strategy, case.format) for it in self.layers
        ):
            level = logging.WARNING if choice.path and not choice.entries else logging.INFO
            where = f"{self.coordinator.size} x {case.hardware.name}"
            _log.log(level, f"{case.format.name} experts on {where}: {choice.explain()}")
        self.layers.append(layer)
        return layer

    @contextmanager
    def step(
        self, num_tokens: int | None = None, *, counts: Sequence[int] | None = None,
        real_tokens: int | None = None, warmup: bool = False,
    ) -> Iterator[Plan]:  # fmt: skip
        """Agree once for a whole forward pass. With every rank's `counts` known, nothing is exchanged.

        Rows from `real_tokens` on are padding, which adds no load. In a `warmup` step, which must be one on
        every rank, all are; no expert moves, and it may take any time.
        """
        with self._steps.running(self._steps.open_step(num_tokens, counts), watched=not warmup) as plan:
            if real_tokens is not None and not (isinstance(real_tokens, Integral) and real_tokens >= 0):
                raise ValueError(f"real_tokens is {real_tokens!r}; pass an int from 0, or None for all")
            real_tokens = 0 if warmup else real_tokens
            if not warmup or counts is None:  # without counts a rank may be draining, and it takes any step for one
                self._balancer.begin_step(plan, real_tokens != 0 and num_tokens != 0)
            if self._real_rows:
                self._real_rows.set(None if real_tokens is None else int(real_tokens))
            yield plan

    @property
    def in_step(self) -> bool:
        return self._steps.plan is not None

    def idle(self, layers: Sequence[FusedMoe] | None = None) -> None:
        """Serve the other ranks' tokens in the open step, through `layers` in order, or else through all."""
        if (plan := self._steps.plan) is None:
            raise RuntimeError("no step is open; call idle() inside `with factory.step(0):`, or call drain()")
        if plan.rounds:
            for layer in (self.call_order or self.layers) if layers is None else layers:
                layer.idle()

    def drain(self) -> None:
        """Serve the other ranks' steps, each through all layers in order, until all are draining."""
        with self._steps.one_thread:
            while plan := self._steps.plan_for_others():
                with self._steps.running(plan):
                    self._balancer.begin_step(plan, has_real_tokens=False)
                    self.idle()

    def expert_load(self) -> Tensor:
        """int64 [model's layer, expert] on the CPU: the real tokens that have chosen each so far, on all ranks."""
        recorder = self._balancer.recorder
        with self._between_steps("expert_load"):
            recorder.advise(counts := recorder.total())
        return recorder.by_model_layer(counts)

    def rank_load(self, load: Tensor) -> Tensor:
        """[model's layer, rank]: each rank's pairs of `load`, with the experts where they are now. It is local."""
        pairs = np.zeros((len(load), self.coordinator.size))
        for layer in self.layers:
            pairs[layer.number] = layer.expert_map.replicas.rank_load(load[layer.number].numpy())
        return torch.from_numpy(pairs)

    def rebalance(self) -> int:
        """Move experts to suit the recent load, for as long as that is worth it. Returns how many moved."""
        with self._between_steps("rebalance"):
            return self._balancer.rebalance()

    def warmup(self) -> None:
        """Compile every kernel that any batch could need. Ranks wait for the slowest, however long it takes."""
        speaks = self.coordinator.rank == 0 and any(it.case.hardware.device.type == "cuda" for it in self.layers)
        if speaks:
            _log.info("compiling kernels, which takes minutes the first time")
        with self._steps.one_thread, with_heartbeat(self.coordinator, "compiling kernels"):
            for layer in {layer.kernels_key(): layer for layer in self.layers[::-1]}.values():
                start = time.monotonic()
                layer.warmup()
                if speaks and (seconds := time.monotonic() - start) > 1:
                    _log.info(f"compiled layer {layer.number}, and those like it, in {seconds:.0f} s")

    def close(self) -> None:
        """Wait for the other ranks, raise any error not yet reported, and free what the layers share."""
        if self.coordinator.ended:
            return
        with self._steps.one_thread:
            try:
                if self.layers and (device := self.layers[0].case.hardware.device).type == "cuda":
                    torch.cuda.synchronize(device)
                self._steps.finish()
                if self.config.save_load_file:
                    self._balancer.recorder.save(self._balancer.recorder.total())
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

    def case(self, weights: ExpertWeights, config: MoeConfig | None = None) -> LayerSpec:
        """What the strategy for a layer with these weights is chosen by."""
        device = weights.gate_up.device
        if self.layers and device != (first := self.layers[0].case.hardware.device):
            raise ValueError(f"these weights are on {device} and earlier layers on {first}; a rank has one device")
        slots = replace(self.placement, expert_num=self.config.expert_num + self.config.redundant_expert)
        return layer_spec_of(weights, config or self.config, slots, self._ranks_per_node)

    def _layer_number(self, given: int | None) -> int:
        if given is None:
            return self.layers[-1].number + 1 if self.layers else 0
        if not (isinstance(given, Integral) and 0 <= given < _MOST_LAYERS):
            raise ValueError(f"layer is {given!r}; pass the model's own number for it, from 0 and below {_MOST_LAYERS}")
        return int(given)

    @contextmanager
    def _between_steps(self, method: str) -> Iterator[None]:
        with self._steps.one_thread:
            self._steps.check_open()
            if self.in_step or is_capturing():
                raise RuntimeError(f"{method}() waits for the device and the other ranks; call it between steps")
            yield

    def _router(self, case: LayerSpec, strategy: Strategy, error_flags: ErrorFlags) -> Router:
        """Layers share a router wherever their tokens look alike."""
        device, tp_size = case.hardware.device, self.config.tp_size
        wire = strategy.wire.quantization if strategy.wire else None
        key = (strategy.router, case.dtype, wire, case.config.moe_k)
        if key not in self._routers:
            self._routers[key] = strategy.router(case, self.coordinator, error_flags, wire)
        if tp_size > 1:
            step_number = self._steps.number_on(device)
            self._tp = self._tp or TpGroup(case, self.coordinator, error_flags, self._tp_gather, step_number)
            self._tp.prepare(case)
        if self._routers[key].can_stall:
            self._steps.watch(device)
        return self._routers[key]


def check_shape(config: MoeConfig) -> None:
    if missing := [name for name in SHAPE_FIELDS if not getattr(config, name)]:
        raise ValueError(f"MoeConfig needs {', '.join(missing)} to build layers")


def checked_weights(weights: ExpertWeights, config: MoeConfig, placement: Placement) -> ExpertWeights:
    gated = Activation.of(config).gated
    return weights.checked(len(placement.local), config.hidden_size, config.intermediate_size, gated)


def layer_spec_of(
    weights: ExpertWeights, config: MoeConfig, placement: Placement, ranks_per_node: tuple[int, ...]
) -> LayerSpec:
    stored, asked = weights.gate_up.dtype, config.activation_dtype
    usual = stored if stored in DENSE_FORMATS else torch.bfloat16
    dtype = usual if asked == "auto" else getattr(torch, asked)
    if stored in DENSE_FORMATS and dtype != stored:
        raise ValueError(f"the weights are {stored} and activation_dtype is {asked}; convert the weights")
    hardware = probe(weights.gate_up.device)
    return LayerSpec(config, hardware, placement, weights.format, dtype, weights.has_bias, ranks_per_node)
