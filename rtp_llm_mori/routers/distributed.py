"""The router on torch.distributed: gloo, NCCL or RCCL."""

import torch
from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.base import Handle, Router
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows


class TorchDistributedRouter(Router):
    """Shows every token to every rank, which picks out its own slots.

    Collectives take their sizes from the host, so sending a token only where it is wanted would mean
    reading the ids back. These sizes follow from the plan alone, and a graph can hold them.
    """

    name = "torch_distributed"

    def __init__(
        self, case: LayerSpec, coordinator: Coordinator, error_flags: ErrorFlags, wire: Quantization | None
    ) -> None:
        super().__init__(case, coordinator, error_flags, wire)
        self.can_stall = case.hardware.device.type != "cpu"
        self._communicator = coordinator.connect(case.hardware.device)

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        return "There is only one rank." if case.placement.ep_size == 1 else None

    @classmethod
    def buffer_bytes(cls, case: LayerSpec) -> int:
        """The gathered tokens, their results, and the results that come back."""
        return 3 * case.max_rows * case.config.hidden_size * case.dtype.itemsize

    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> Handle:
        # Clamped first, or narrowing to int32 could turn a wild id into a valid one.
        ids = tokens.ids if tokens.ids.dtype == torch.int32 else tokens.ids.clamp(-1, 2**31 - 1).int()
        small = [tokens.weights.float(), ids, *([] if tokens.scale is None else [tokens.scale])]
        as_bytes = [_row_bytes(part) for part in small]
        with self.coordinator.translate_errors("dispatching"):
            x = self._communicator.all_gather(_padded(_row_bytes(tokens.x), size))
            packed = self._communicator.all_gather(_padded(torch.cat(as_bytes, 1), size))
        columns = packed.split([part.shape[1] for part in as_bytes], 1)
        unpacked = (column.contiguous().view(part.dtype) for column, part in zip(columns, small, strict=True))
        return Handle(Rows(x.view(tokens.x.dtype), *unpacked), out.new_empty(len(x), out.shape[1]), out)

    def combine(self, handle: Handle) -> None:
        # A reduce-scatter would move the same bytes, but round after every hop.
        with self.coordinator.translate_errors("combining"):
            shares = self._communicator.all_to_all(handle.results).unflatten(0, (self.coordinator.size, -1))
        torch.sum(shares[:, : len(handle.out)], 0, out=handle.out)


def _row_bytes(rows: Tensor) -> Tensor:
    """By way of one axis, because an axis of length 0 or 1 may have a stride that `view` refuses."""
    flat = rows.as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize)


def _padded(rows: Tensor, size: int) -> Tensor:
    """Bytes of 0xFF read as id -1, an empty slot."""
    return rows if len(rows) == size else torch.nn.functional.pad(rows, (0, 0, 0, size - len(rows)), value=0xFF)
