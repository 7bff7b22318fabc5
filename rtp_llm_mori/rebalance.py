"""Where a factory's experts start, and when they move."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from rtp_llm_mori.balancing.files import read_placement
from rtp_llm_mori.balancing.moves import improve
from rtp_llm_mori.balancing.planner import Topology, plan
from rtp_llm_mori.balancing.replicas import Array, Replicas
from rtp_llm_mori.comm.communicator import is_capturing
from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.config import MoeConfig, require_expert_parallelism
from rtp_llm_mori.layer.expert_load import LoadRecorder
from rtp_llm_mori.layer.expert_mover import ExpertMover
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.utils.digests import digest_of

_log = logging.getLogger(__name__)
LAYERS_AT_A_TIME = 4  # while serving; those that gain most go first
SAVE_STEPS = 64
_ADVICE_STEPS = (8, 64, 512, 4096)  # of large batches, whose time a look at the counts hardly adds to
_REMEMBERED_PAIRS = 10_000  # for each rank and layer: at so many, chance is 1% of a rank's load


def check_placement(config: MoeConfig, ep_size: int) -> Array | None:
    """Raise unless the balancing options suit the model and `ep_size` ranks. Returns the placement file's map."""
    require_expert_parallelism(config, ep_size)
    return read_placement(config, ep_size) if config.placement_file else None


class Balancer:
    def __init__(
        self, config: MoeConfig, coordinator: Coordinator, ranks_per_node: tuple[int, ...], layers: Sequence[FusedMoe]
    ) -> None:
        self._config, self._coordinator, self._layers = config, coordinator, layers
        with coordinator.all_or_none("the placement"):
            rows = check_placement(config, coordinator.size)
            self.recorder = LoadRecorder(config, coordinator, layers)
        self._rows = [] if rows is None else rows.tolist()
        coordinator.agree("the placement", {"the content of placement_file": digest_of(str(self._rows).encode())})
        self.mover = ExpertMover(coordinator)
        self._topology = Topology(config.expert_num, config.redundant_expert, ranks_per_node, config.expert_group_num)
        self._steps = self._heavy_steps = 0
        self._seen: dict[int, Array] = {}  # each layer's counts when last looked at
        self._recent: dict[int, Array] = {}

    def first_replicas(self, number: int) -> Replicas:
        """Where the experts of the model's layer start."""
        if number < len(self._rows):
            return Replicas(np.array(self._rows[number]), self._coordinator.size)
        return Replicas(plan(np.zeros(self._config.expert_num), self._topology), self._coordinator.size)

    def begin_step(self, step: Plan, has_real_tokens: bool) -> None:
        """Every rank comes here for the same steps, before their first layer, so all reach the same decisions."""
        if not step.rounds or not self._layers:
            return
        config, recorder = self._config, self.recorder
        moves = config.rebalance_steps and self._steps and self._steps % config.rebalance_steps == 0
        saves = config.save_load_file and self._steps and self._steps % SAVE_STEPS == 0
        self._steps += 1
        if (moves or saves) and self._may_pause(has_real_tokens):
            counts = recorder.total()
            if saves:
                recorder.save(counts)
            if moves:
                self._observe(counts)
                self._improve(LAYERS_AT_A_TIME)
        if recorder.may_advise and self._layers[0].expert_map.is_heavy(step):
            self._heavy_steps += 1
            if self._heavy_steps in _ADVICE_STEPS:
                self._advise(has_real_tokens)

    def rebalance(self) -> int:
        """Move experts until no move is worth it. Returns how many moved."""
        if self._coordinator.size == 1:
            return 0
        for layer in self._layers:
            self.mover.movable(layer)
        self._observe(self.recorder.total())
        return sum(iter(lambda: self._improve(None), 0))

    def _may_pause(self, has_real_tokens: bool) -> bool:
        """Not while any rank captures or profiles, nor when all are warming up."""
        mine = (is_capturing() or torch.autograd._profiler_enabled(), has_real_tokens)
        busy, serving = zip(*self._coordinator.exchange(f"pausing at step {self._steps}", mine), strict=True)
        return any(serving) and not any(busy)

    def _advise(self, has_real_tokens: bool) -> None:
        """Rank 0's own tokens are a fair sample, unless its executor has counted only its own experts."""
        if self._config.partial_sums:
            if self._may_pause(has_real_tokens):
                self.recorder.advise(self.recorder.total())
        elif self._coordinator.rank == 0 and not is_capturing():
            self.recorder.advise(self.recorder.own())

    def _observe(self, counts: Array) -> None:
        """Older load fades as newer arrives, down to as much again, or to what a sound estimate needs."""
        for index, total in enumerate(counts):
            new, old = total - self._seen.get(index, 0), self._recent.get(index, 0 * total)
            kept = max(new.sum(), _REMEMBERED_PAIRS * self._coordinator.size)
            self._seen[index], self._recent[index] = total, new + old * min(1, kept / max(old.sum(), 1))

    def _improve(self, most_layers: int | None) -> int:
        """Move a few experts in each of the layers that gain most. Returns how many."""
        coordinator, layers, proposals = self._coordinator, self._layers, []
        # Each layer is planned on one rank, which is quicker, and leaves no room for ranks to round differently.
        with coordinator.all_or_none("planning moves"):
            for layer in layers[coordinator.rank :: coordinator.size]:
                if found := improve(layer.expert_map.replicas, self._recent[layer.index], self._topology.domains):
                    proposals.append((float(found[0]), layer.index, found[1].tolist()))
        everyone = (proposal for theirs in coordinator.exchange("the planned moves", proposals) for proposal in theirs)
        chosen = sorted(everyone, reverse=True)[:most_layers]
        moved = sum(self.mover.move(layers[index], np.array(experts)) for _, index, experts in chosen)
        if moved and coordinator.rank == 0:
            _log.debug(f"moved {moved} experts in layers {sorted(layers[index].number for _, index, _ in chosen)}")
        return moved
