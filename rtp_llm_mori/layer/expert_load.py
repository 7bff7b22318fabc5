"""Reads the layers' counts, between steps: for callers, for a load file, and to say when balancing would pay."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.balancing.files import LOAD, check_replaceable, read_load, write_load
from rtp_llm_mori.balancing.replicas import Array, Replicas, imbalance
from rtp_llm_mori.comm.communicator import Communicator
from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.transfer import wait_for_device
from rtp_llm_mori.config import MoeConfig, is_balanced
from rtp_llm_mori.layer.module import FusedMoe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.utils.json_file import locked

_log = logging.getLogger(__name__)
_COSTLY = 1.2  # the busiest rank over the mean
_ENOUGH_PAIRS = 1000  # for each rank and layer, so that chance alone cannot reach that


class LoadRecorder:
    def __init__(self, config: MoeConfig, coordinator: Coordinator, layers: Sequence[FusedMoe]) -> None:
        self._config, self._coordinator, self._layers = config, coordinator, layers
        self.may_advise = coordinator.size > 1 and not is_balanced(config) and not config.fake_balance_expert
        self._path = Path(config.save_load_file).expanduser().absolute() if config.save_load_file else None
        self._saved: Array | int = 0  # of the counts, what the file has already
        if self._path and coordinator.rank == 0:
            with locked(self._path):
                self._recorded(self._path, config.layer_num)

    def own(self) -> Array:
        """[layer as created, expert], as this rank has counted."""
        if not self._layers:
            return np.zeros((0, self._config.expert_num), dtype=np.int64)
        wait_for_device(self._coordinator, self._layers[0].case.hardware.device, "reading the experts' load")
        return torch.stack([layer.expert_map.counts for layer in self._layers]).cpu().numpy()

    def total(self) -> Array:
        """The same over all ranks. It is collective."""
        coordinator, config = self._coordinator, self._config
        with coordinator.all_or_none(f"reading the load of {len(self._layers)} layers"):
            counts = self.own()
        if coordinator.size == 1 or not self._layers:
            return counts
        if config.partial_sums:  # every rank has every token, and an executor counts only its own experts
            share = Placement(config.expert_num, coordinator.size, coordinator.rank).local
            counts[:, : share.start] = counts[:, share.stop :] = 0
        with coordinator.translate_errors("adding up the experts' load"):
            return self._communicator.all_gather(torch.from_numpy(counts)[None]).sum(0).numpy()

    def by_model_layer(self, counts: Array) -> Tensor:
        numbers = [layer.number for layer in self._layers]
        load = np.zeros((max([self._config.layer_num - 1, *numbers]) + 1, counts.shape[1]), dtype=np.int64)
        np.add.at(load, numbers, counts)
        return torch.from_numpy(load)

    def save(self, counts: Array) -> None:
        """Add what is new to `save_load_file`, which an earlier run or another factory may have written to."""
        if not self._path or self._coordinator.rank or not self._layers:
            return
        load = self.by_model_layer(counts).numpy()[: self._config.layer_num or None]
        try:
            with locked(self._path):
                write_load(self._path, self._recorded(self._path, len(load)) + (load - self._saved))
            self._saved = load
        except (OSError, ValueError) as error:  # a full disk must not stop a server
            _log.error(f"the experts' load was not saved to {self._path}: {error}")

    def advise(self, counts: Array) -> None:
        """Say once that the ranks are far from level, if they are."""
        size, counts = self._coordinator.size, counts[counts.sum(1) >= _ENOUGH_PAIRS * self._coordinator.size]
        if not self.may_advise or not len(counts):
            return
        in_order = Replicas(np.arange(self._config.expert_num), size)
        if (busiest := imbalance(np.stack([in_order.rank_load(row) for row in counts])).mean()) >= _COSTLY:
            self.may_advise = False
            if self._coordinator.rank == 0:
                _log.warning(
                    f"the busiest rank has {busiest:.2f} times the mean load, and in large batches all wait for it; "
                    "set --rebalance_steps 100, or record with --save_load_file and run `rtp-llm-mori balance`"
                )

    def _recorded(self, path: Path, layer_num: int) -> Array | int:
        """What the file holds, which must be for this model. A `layer_num` of 0 is not known yet."""
        check_replaceable(path, LOAD)
        if not path.exists() or not path.stat().st_size:
            return 0
        layers, experts = (load := read_load(path)).shape
        if experts != self._config.expert_num or layer_num not in (0, layers):
            raise ValueError(f"{path} is another model's, with {layers} layers of {experts} experts; name a new file")
        return load

    @cached_property
    def _communicator(self) -> Communicator:
        return self._coordinator.connect(torch.device("cpu"))
