"""Copies a layer's experts between ranks: as checkpoints store them at the start, and packed while they serve."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.balancing.replicas import Array, Replicas
from rtp_llm_mori.comm.communicator import Communicator
from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.timeout import device_guard
from rtp_llm_mori.comm.transfer import Transfer, wait_for_device
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.utils.errors import describe
from rtp_llm_mori.weights import ExpertWeights


class ExpertMover:
    """Every method is collective."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._communicator: Communicator | None = None

    def place(self, weights: ExpertWeights, replicas: Replicas) -> ExpertWeights:
        """From the experts in order to those of this rank's slots. They are not packed yet, so any executor will do."""
        in_order = Replicas(np.arange(len(replicas.homes)), replicas.ep_size)
        if np.array_equal(replicas.experts, in_order.experts):
            return weights
        coordinator, parts, device = self._coordinator, weights.tensors(), weights.gate_up.device
        coordinator.agree("the experts' tensors", {"the tensors of an expert": _layout(list(parts.values()))})
        slots = int(np.count_nonzero(replicas.ranks == coordinator.rank))
        with self._transferring(device, in_order, replicas, np.arange(len(replicas.experts))) as transfer:
            for name, part in parts.items():
                parts[name] = transfer.store(transfer.fetch(part), part.new_empty(slots, *part.shape[1:]))
        return ExpertWeights(**parts)

    def movable(self, layer: FusedMoe) -> list[Tensor]:
        """The layer's packed tensors, once all ranks have shown that theirs are alike."""
        executor, coordinator = layer.executor, self._coordinator
        with coordinator.all_or_none(f"checking that layer {layer.number}'s experts can move"):
            tensors = _expert_tensors(executor) if layer.case.placement.local else []
            if tensors is None:
                raise ValueError(
                    f"the {executor.name} executor ({type(executor).__name__}) cannot move experts while they serve; "
                    "use placement_file in place of rebalance_steps and rebalance(), or another executor"
                )
            if layer.expert_map.is_skipped:
                raise ValueError("these partial sums were built for experts that stay in order; set rebalance_steps")
        layouts = coordinator.exchange("the packed experts' tensors", _layout(tensors))
        if any(layout not in ([], layouts[0]) for layout in layouts):
            raise ValueError(
                f"the {executor.name} executor has packed layer {layer.number} differently on different ranks, "
                "so its experts cannot move; set rebalance_steps, which makes it pack them alike"
            )
        empty = (torch.empty(0, *shape, dtype=getattr(torch, dtype)) for dtype, shape in layouts[0])
        return tensors or [tensor.to(layer.case.hardware.device) for tensor in empty]

    def move(self, layer: FusedMoe, experts: Array) -> int:
        """Give the layer's slots these experts, in place. Nothing is overwritten until all ranks have all of theirs."""
        old, new = layer.expert_map.replicas, Replicas(experts, self._coordinator.size)
        tensors, device = self.movable(layer), layer.case.hardware.device
        changed = np.flatnonzero(new.experts != old.experts)
        with self._transferring(device, old, new, changed) as transfer:
            arrived = [transfer.fetch(tensor) for tensor in tensors]
        with self._or_leave(), torch.inference_mode():  # where tensors made in either mode can be written
            for rows, tensor in zip(arrived, tensors, strict=True):
                transfer.store(rows, tensor)
            layer.expert_map.move_to(new)
            wait_for_device(self._coordinator, device, "moving experts")  # the host may go on in another stream
        return len(changed)

    @contextmanager
    def _transferring(self, device: torch.device, old: Replicas, new: Replicas, wanted: Array) -> Iterator[Transfer]:
        coordinator = self._coordinator
        self._communicator = self._communicator or coordinator.connect(device)
        with self._or_leave(), device_guard(device):
            with coordinator.translate_errors("moving experts"):
                yield Transfer(self._communicator, coordinator.rank, old, new, wanted)
            # A GPU's collective that has lost a rank may end without an error, but that rank cannot answer this.
            wait_for_device(coordinator, device, "moving experts")
            coordinator.exchange("the moved experts")

    @contextmanager
    def _or_leave(self) -> Iterator[None]:
        """Half a move would give wrong results, so after any failure the factory refuses all calls."""
        try:
            yield
        except BaseException as error:
            self._coordinator.leave(f"moving experts failed: {describe(error)}")
            raise


def _expert_tensors(executor: Executor) -> list[Tensor] | None:
    """Another package's subclass of ours may keep more for each expert, so it must answer for itself."""
    kind = type(executor)
    is_ours, inherits = (it.__module__.startswith("rtp_llm_mori.") for it in (kind, kind.expert_tensors))
    return executor.expert_tensors() if is_ours or not inherits else None


def _layout(tensors: list[Tensor]) -> list[tuple[str, list[int]]]:
    return [(str(tensor.dtype).removeprefix("torch."), list(tensor.shape[1:])) for tensor in tensors]
