"""The few collectives that this package needs, on a connection of its own."""

import ctypes
import gc
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Communicator:
    """A gloo or NCCL communicator that belongs to no process group.

    The host's groups have the host's timeout, and only the whole job can add one. This has its own
    timeout, needs only its members, and can be dropped, which peers on gloo notice at once.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout_s: float) -> None:
        self.size, self._captured = size, False
        backend: Any = dist.ProcessGroupGloo if device.type == "cpu" else dist.ProcessGroupNCCL
        self._backend: Any = backend(store, rank, size, timedelta(seconds=timeout_s))
        # NCCL connects on first use, which must not fall inside a graph capture.
        self.all_to_all(self.all_gather(torch.zeros(1, device=device)))

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's contiguous `part`, joined along the first axis."""
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        self._captured |= part.is_cuda and is_capturing()  # every round begins with this
        self._backend._allgather_base(_bytes(whole), _bytes(part)).wait()
        return whole

    def all_to_all(self, whole: Tensor) -> Tensor:
        """Cut the first axis into one equal part for each rank, and swap the parts."""
        swapped = torch.empty_like(whole)
        self._backend.alltoall_base(_bytes(swapped), _bytes(whole), [], []).wait()
        return swapped

    def all_to_all_rows(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank its run of `rows`, [n, width] bytes, and return the runs that they send."""
        arrived = rows.new_empty(sum(received), rows.shape[1])
        self._backend.alltoall_base(arrived, rows, received, sent).wait()
        return arrived

    def close(self) -> None:
        """Never waits, for a peer or for a graph."""
        backend, self._backend = self._backend, None
        if backend is None:
            return
        if self._captured and _any_graph_lives():
            # NCCL's abort, and so its destructor, waits until every graph that uses the communicator is gone.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
        else:
            backend.abort()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _any_graph_lives() -> bool:
    gc.collect()
    return any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())


def _bytes(tensor: Tensor) -> Tensor:
    """gloo knows no FP8."""
    return tensor.view(-1).view(torch.uint8)
