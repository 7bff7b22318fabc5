"""The router on torch.distributed: gloo, NCCL or RCCL."""

import torch
from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.base import Handle, Router
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows

_ONE_GATHER_BYTES = 8 << 20  # up to here, copying the tokens out from among their routes beats a second collective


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
        self._communicator = (
            self.roll_call.communicator if self.roll_call else coordinator.connect(case.hardware.device)
        )

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        return "There is only one rank." if case.placement.ep_size == 1 else None

    @classmethod
    def buffer_bytes(cls, case: LayerSpec) -> int:
        """The gathered tokens, their results, and the results that come back."""
        return case.max_rows * case.config.hidden_size * (case.dtype.itemsize + 2 * case.sum_dtype.itemsize)

    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> Handle:
        # Clamped first, or narrowing to int32 could turn a wild id into a valid one.
        ids = tokens.ids if tokens.ids.dtype == torch.int32 else tokens.ids.clamp(-1, 2**31 - 1).int()
        x, small = tokens.x, [tokens.weights.float(), ids, *([] if tokens.scale is None else [tokens.scale])]
        if self.coordinator.size * size * x.shape[1] * x.itemsize <= _ONE_GATHER_BYTES:
            x, *small = self._gather([x, *small], size)
        else:
            (x,), small = self._gather([x], size), self._gather(small, size)
        return Handle(Rows(x, *small), out.new_empty(len(x), out.shape[1], dtype=self.case.sum_dtype), out)

    def combine(self, handle: Handle) -> None:
        # A reduce-scatter would move the same bytes, but round after every hop.
        with self.coordinator.translate_errors("combining"):
            shares = self._communicator.all_to_all(handle.results).unflatten(0, (self.coordinator.size, -1))
        if shares.dtype == handle.out.dtype:
            torch.sum(shares[:, : len(handle.out)], 0, out=handle.out)
        else:  # with `out=`, torch would narrow the terms
            handle.out.copy_(shares[:, : len(handle.out)].sum(0))

    def _gather(self, parts: list[Tensor], size: int) -> list[Tensor]:
        """Every rank's `size` rows of each part, in one collective."""
        as_bytes = [_row_bytes(part) for part in parts]
        packed = torch.cat(as_bytes, 1) if len(parts) > 1 else as_bytes[0]
        with self.coordinator.translate_errors("dispatching"):
            columns = self._communicator.all_gather(_padded(packed, size)).split([it.shape[1] for it in as_bytes], 1)
        return [column.contiguous().view(part.dtype) for column, part in zip(columns, parts, strict=True)]


def _row_bytes(rows: Tensor) -> Tensor:
    """By way of one axis, because an axis of length 0 or 1 may have a stride that `view` refuses."""
    flat = rows.as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize)


def _padded(rows: Tensor, size: int) -> Tensor:
    """Bytes of 0xFF read as id -1, an empty slot."""
    return rows if len(rows) == size else torch.nn.functional.pad(rows, (0, 0, 0, size - len(rows)), value=0xFF)
