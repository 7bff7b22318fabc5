"""Rows as MoRI carries them, and back.

Ids are int32, with expert e on rank e // E, so a rank with fewer than E experts leaves a gap. Weights are float32.
What MoRI calls scales, and copies unread, is each row's label: its tag, and then its scales if it has any.

10 experts on 4 ranks, ours:   0 1 2 | 3 4 5 | 6 7 | 8 9
                       MoRI's: 0 1 2 | 3 4 5 | 6 7 | 9 10
"""

from itertools import product

import torch
from torch import Tensor

from rtp_llm_mori.routers.mori.buffers import Buffers
from rtp_llm_mori.spec.error_flags import ErrorFlag, ErrorFlags
from rtp_llm_mori.spec.id_map import IdMap
from rtp_llm_mori.spec.rows import ID_DTYPES, Rows
from rtp_llm_mori.spec.tag import TAG_WORDS, Tag
from rtp_llm_mori.utils.intmath import cdiv

_PROGRAMS_PER_SM = 8


class Packing:
    """In plain torch, on the CPU. There the layer has already refused ids past the last expert."""

    @torch.inference_mode(False)  # or a call outside that mode could not write these tensors
    def __init__(self, buffers: Buffers, error_flags: ErrorFlags) -> None:
        case, wire = buffers.case, buffers.wire
        placement, device, moe_k = case.placement, case.hardware.device, case.config.moe_k
        self._buffers, self._error_flags = buffers, error_flags
        self.untagged = Tag(0, 0, torch.zeros(1, dtype=torch.int32, device=device))  # for a round outside any layer

        def rows_of(count: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(count, width, dtype=dtype, device=device)

        sent, arrived = buffers.capacity, placement.ep_size * buffers.capacity
        self._weights, self._ids = rows_of(sent, moe_k, torch.float32), rows_of(sent, moe_k, torch.int32)
        self._labels = rows_of(sent, buffers.label_words, torch.int32)
        # MoRI's heap is uncached and a GEMM reads each row many times, so executors get this copy.
        self.unpacked = Rows(
            rows_of(arrived, buffers.width, buffers.token_dtype),
            rows_of(arrived, moe_k, torch.float32).zero_(),
            rows_of(arrived, moe_k, torch.int32).fill_(-1),
            rows_of(arrived, buffers.scale_count, wire.scale_dtype) if wire else None,
        )
        stride, ranks = placement.most_per_rank, range(placement.ep_size)
        theirs = [rank * stride + row for rank in ranks for row in range(len(placement.experts_of(rank)))]
        self._to_mori = self._from_mori = None
        if theirs[-1] >= len(theirs):
            ours = {their_id: our_id for our_id, their_id in enumerate(theirs)}
            tables = theirs, [ours.get(their_id, -1) for their_id in range(theirs[-1] + 1)]
            self._to_mori, self._from_mori = (torch.tensor(it, dtype=torch.int32, device=device) for it in tables)

    def pack(self, tokens: Rows, tag: Tag) -> tuple[Tensor, Tensor, Tensor]:
        """Weights, labels and ids for dispatch. Only the ids are cut to length: MoRI looks at no other's."""
        count, slots = len(tokens.ids), tag.id_map.apply_on_cpu(tokens.ids) if tag.id_map else tokens.ids
        self._weights[:count], self._ids[:count] = tokens.weights, _looked_up(slots, self._to_mori)
        self._labels[:count, :TAG_WORDS] = tag.words()
        if tokens.scale is not None:
            self._scales_in(self._labels, tokens.scale.dtype)[:count] = tokens.scale
        return self._weights, self._labels, self._ids[:count]

    def unpack(self, arrived: Rows, bound: int, tag: Tag, results: Tensor) -> None:
        """Copy the live rows to `unpacked`. One with another tag gets a local expert and a NaN weight.

        `arrived` are MoRI's buffers, with the labels as `scale`. Live rows from `bound` on get NaN in `results`.
        """
        count = arrived.count.numpy()[0]  # type: ignore[union-attr]
        x, weights, ids, labels = (part[:count] for part in arrived[:4])  # type: ignore[index]
        new, foreign = self.unpacked, self._error_flags.compare(tag.words(), labels[:, :TAG_WORDS])
        new.x[:count], new.weights[:count], new.ids[:count] = x, weights, _looked_up(ids, self._from_mori)
        if new.scale is not None:
            new.scale[:count] = self._scales_in(labels, new.scale.dtype)
        new.weights[:count][foreign], new.ids[:count][foreign] = torch.nan, -1
        new.ids[:count, 0][foreign] = self._buffers.case.placement.local.start
        results[bound:count] = torch.nan

    def _scales_in(self, labels: Tensor, dtype: torch.dtype) -> Tensor:
        return labels[:, TAG_WORDS:].view(dtype)[:, : self._buffers.scale_count]


class FusedPacking(Packing):
    """One launch each way. An id past the last expert is reported, and makes its token NaN."""

    def __init__(self, buffers: Buffers, error_flags: ErrorFlags) -> None:
        from rtp_llm_mori.kernels.mori_rows import PACKED_ROWS, WIDEST, pack_routes, unpack_rows
        from rtp_llm_mori.kernels.runtime.launch import Launch

        super().__init__(buffers, error_flags)
        case, placement = buffers.case, buffers.case.placement
        shape = (case.config.moe_k, buffers.scale_count, buffers.label_words)
        self._packed_rows, self._most_programs = PACKED_ROWS, _PROGRAMS_PER_SM * case.hardware.num_sms
        self._bad_id = error_flags.flags[ErrorFlag.BAD_ID :]
        self._unmapped = (None, None, None, 0, placement.expert_num)
        self._pack = {
            kind: Launch(pack_routes, (*shape, PACKED_ROWS), num_warps=1)
            for kind in product(ID_DTYPES, {torch.float32, case.dtype}, (False, True))
        }
        widths = (buffers.width, case.config.hidden_size, WIDEST)
        self._unpack = Launch(unpack_rows, (placement.local.start, *shape, *widths), num_warps=4)
        x, weights, ids, scale, _ = leading(self.unpacked, 1)
        zero = self.untagged.placement_version
        for id_dtype, weight_dtype, maps in self._pack:  # compiled now, so never inside a step
            tag = self.untagged._replace(id_map=IdMap(zero, zero.long(), zero) if maps else None)
            self.pack(Rows(x, weights.to(weight_dtype), ids.to(id_dtype), scale), tag)

    def pack(self, tokens: Rows, tag: Tag) -> tuple[Tensor, Tensor, Tensor]:
        _, weights, ids, scale, _ = tokens
        if count := ids.shape[0]:
            mapping = (*tag.id_map, tag.id_map.table.shape[0]) if tag.id_map else self._unmapped
            self._pack[ids.dtype, weights.dtype, tag.id_map is not None](
                (cdiv(count, self._packed_rows), 1, 1), ids, weights, scale, count, *tag[:3],
                self._to_mori, self._bad_id, *mapping, self._ids, self._weights, self._labels,
            )  # fmt: skip
        return self._weights, self._labels, self._ids[:count]

    def unpack(self, arrived: Rows, bound: int, tag: Tag, results: Tensor) -> None:
        self._unpack(
            (min(bound, self._most_programs), 1, 1), *arrived, bound, *tag[:3],
            self._from_mori, self._error_flags.mismatches, *self.unpacked[:4], results,
        )  # fmt: skip


def packing_for(buffers: Buffers, error_flags: ErrorFlags) -> Packing:
    return (FusedPacking if buffers.case.hardware.device.type == "cuda" else Packing)(buffers, error_flags)


def leading(rows: Rows, count: int) -> Rows:
    x, weights, ids, scale, _ = rows
    return Rows(x[:count], weights[:count], ids[:count], None if scale is None else scale[:count])


def _looked_up(ids: Tensor, table: Tensor | None) -> Tensor:
    return ids.clamp(min=-1) if table is None else table[ids.clamp(min=0)].masked_fill(ids < 0, -1)
