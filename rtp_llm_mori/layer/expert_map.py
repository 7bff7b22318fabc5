"""From a model's expert ids to the slots that routers and executors know, counting them on the way.

Slots are numbered through the ranks. A shared expert is one more slot at the end of each rank's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.balancing.replicas import LIGHT_PAIRS, Array, Replicas
from rtp_llm_mori.comm.communicator import is_capturing
from rtp_llm_mori.config import is_balanced
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.layer.replica_choice import PlainSpread, spare_tables
from rtp_llm_mori.spec.error_flags import ErrorFlag, ErrorFlags
from rtp_llm_mori.spec.id_map import IdMap
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.plan import Plan

_ALL_ROWS = 2**31 - 1
Routes = tuple[Tensor, Tensor]  # weights, and ids or slots


class RealRows:
    """How many leading rows of a batch are not padding. It is on the device, so replayed graphs follow it."""

    @torch.inference_mode(False)  # or a call outside that mode could not write it
    def __init__(self, device: torch.device, rows: int = _ALL_ROWS) -> None:
        self._rows = rows
        self.tensor = torch.full((1,), rows, dtype=torch.int32, device=device)

    def set(self, rows: int | None) -> None:
        """None is all. A graph must not hold this, or it would overrule the step that replays it."""
        rows = _ALL_ROWS if rows is None else min(rows, _ALL_ROWS)
        if rows != self._rows and not is_capturing():
            self._rows = rows
            self.tensor.fill_(rows)

    @contextmanager
    def none(self) -> Iterator[None]:
        """For a block whose rows must not count. This a graph may hold."""
        kept = self.tensor.clone()
        self.tensor.zero_()
        try:
            yield
        finally:
            self.tensor.copy_(kept)


class ExpertMap:
    """One layer's. Its tensors keep their addresses when experts move, so graphs stay valid."""

    @torch.inference_mode(False)
    def __init__(self, case: LayerSpec, replicas: Replicas, real_rows: RealRows, error_flags: ErrorFlags) -> None:
        config, device, placement = case.config, case.hardware.device, case.placement
        self.replicas, self.real_rows, self._case = replicas, real_rows, case
        self.counts = torch.zeros(len(replicas.homes), dtype=torch.int64, device=device)
        self.version = torch.zeros(1, dtype=torch.int32, device=device)  # how often its experts have moved
        self.is_skipped = False  # the executor counts, and takes the model's ids
        self.moe_k, self.shared_slots = config.moe_k, None
        self._slot_ids: Array = np.arange(len(replicas.experts))
        if placement.expert_num > len(replicas.experts):
            # In partial sums every rank has every token, so they take turns.
            ranks = range(placement.ep_size) if config.partial_sums else [placement.rank]
            last = [placement.experts_of(rank)[-1] for rank in ranks]
            self.moe_k, self.shared_slots = config.moe_k - 1, torch.tensor(last, dtype=torch.int32, device=device)
            self._slot_ids += replicas.ranks
        table = torch.tensor(self._slot_ids[replicas.homes], dtype=torch.int32, device=device)
        real = torch.zeros_like(real_rows.tensor) if config.fake_balance_expert else real_rows.tensor
        self.id_map = IdMap(table, self.counts, real)

        self._map: Callable[[IdMap, Tensor, Tensor, Tensor | None], Routes] = self._map_on_cpu
        spread: Any = PlainSpread
        if device.type == "cuda":
            from rtp_llm_mori.kernels.expert_map import MapIds
            from rtp_llm_mori.kernels.spread import Spread

            flag = error_flags.flags[ErrorFlag.BAD_ID :]
            self._map, spread = MapIds(self.id_map, self.moe_k, self.shared_slots, case.dtype, flag), Spread
        self._spare_tables = spare_tables(replicas, self._slot_ids, device) if config.redundant_expert else None
        self._spread: Any = self._spare_tables and spread(self._spare_tables, self.counts, config.moe_k)

    def leave_counting_to(self, executor: Executor) -> None:
        """For tokens that do not travel: if their ids are slots already, a launch here would only count."""
        local = self._case.placement.local
        if local and self.shared_slots is None and not is_balanced(self._case.config):
            self.is_skipped = executor.count_into(self.counts[local.start : local.stop], self.id_map.real_rows)

    def __call__(
        self, plan: Plan, weights: Tensor, ids: Tensor, shared_weights: Tensor | None = None, first_row: int = 0
    ) -> Routes:
        """The same routes, as float32 weights and int32 slots. `first_row` is where they begin in the batch."""
        id_map = self.id_map_for(plan, first_row)
        shared_weights = None if shared_weights is None else shared_weights.contiguous()
        weights, slots = self._map(id_map, weights.contiguous(), ids.contiguous(), shared_weights)
        self.spread(plan, id_map, slots)
        return weights, slots

    def id_map_for(self, plan: Plan, first_row: int = 0) -> IdMap:
        """For whichever launch maps the batch. If the plan `splits`, it counts apart, and `spread` must follow."""
        if self.splits(plan):
            return self.id_map._replace(counts=torch.zeros_like(self.counts), first_row=first_row)
        return self.id_map._replace(first_row=first_row) if first_row else self.id_map

    def spread(self, plan: Plan, id_map: IdMap, slots: Tensor) -> None:
        """Send some of a large batch from these homes to spares."""
        if self.splits(plan) and slots.shape[0]:
            self._spread(slots, id_map.counts, LIGHT_PAIRS * slots.shape[0] / _rows_in_a_round(plan))

    def splits(self, plan: Plan) -> bool:
        """Whether the batch is large enough to share out among replicas."""
        return self._spread is not None and self.is_heavy(plan)

    def is_heavy(self, plan: Plan) -> bool:
        """Whether a round's cost follows its pairs, and no longer just the weights that it reads."""
        return 2 * _rows_in_a_round(plan) * self.moe_k >= LIGHT_PAIRS * len(self.replicas.homes)

    def move_to(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.id_map.table.copy_(torch.from_numpy(self._slot_ids[replicas.homes]))
        self.version += 1
        if self._spare_tables:
            tables = spare_tables(replicas, self._slot_ids, torch.device("cpu"))
            for table, new in zip(self._spare_tables, tables, strict=True):
                table.copy_(new)

    def _map_on_cpu(self, id_map: IdMap, weights: Tensor, ids: Tensor, shared_weights: Tensor | None) -> Routes:
        weights, slots = weights.float(), id_map.apply_on_cpu(ids)
        if self.shared_slots is None:
            return weights, slots
        shared = self.shared_slots[torch.arange(len(ids)) % len(self.shared_slots)]
        shared_weights = weights.new_ones(len(ids)) if shared_weights is None else shared_weights.float()
        return torch.column_stack([weights, shared_weights]), torch.column_stack([slots, shared])


def _rows_in_a_round(plan: Plan) -> int:
    return min(plan.expected_rows, plan.row_bound)
