"""Copying experts' tensors between ranks."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rtp_llm_mori.balancing.replicas import Array, Replicas
from rtp_llm_mori.comm.communicator import Communicator
from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.timeout import call_with_timeout, synchronize


class Transfer:
    """This rank's part in filling the slots `wanted` of the placement `new`, from where `old` has their experts."""

    def __init__(self, communicator: Communicator, rank: int, old: Replicas, new: Replicas, wanted: Array) -> None:
        self._communicator = communicator
        sources = old.homes[new.experts[wanted]]
        senders, receivers = old.ranks[sources], new.ranks[wanted]
        self._sent = np.bincount(receivers[senders == rank], minlength=new.ep_size).tolist()
        self._received = np.bincount(senders[receivers == rank], minlength=new.ep_size).tolist()
        self._leaving = torch.from_numpy(sources[senders == rank] - old.ranks.searchsorted(rank))
        by_sender = senders[receivers == rank].argsort(kind="stable")
        self._arriving = torch.from_numpy(wanted[receivers == rank][by_sender] - new.ranks.searchsorted(rank))

    def fetch(self, tensor: Tensor) -> Tensor:
        """What arrives, given one of the tensors of the old slots. It is collective, and changes nothing."""
        leaving = _bytes(tensor).index_select(0, self._leaving.to(tensor.device)).flatten(1).contiguous()
        return self._communicator.all_to_all_rows(leaving, self._sent, self._received)

    def store(self, arrived: Tensor, tensor: Tensor) -> Tensor:
        """Write what has arrived into the tensor of the new slots."""
        slots = _bytes(tensor)
        for row, expert in zip(self._arriving.tolist(), arrived, strict=True):
            slots[row] = expert.view(slots.shape[1:])
        return tensor


def wait_for_device(coordinator: Coordinator, device: torch.device, doing: str) -> None:
    """For all its streams. A kernel may be waiting for a lost rank, so this waits no longer than `timeout_s`."""
    if device.type != "cpu":
        with coordinator.translate_errors(doing):
            call_with_timeout(coordinator.timeout_s, partial(synchronize, device), device)


def _bytes(tensor: Tensor) -> Tensor:
    """A view, whatever the strides. Neither gloo nor indexing knows every dtype."""
    return tensor.unsqueeze(-1).view(torch.uint8)
