"""Renumbering and narrowing expert ids, in one launch."""

from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.spec.rows import ID_DTYPES
from rtp_llm_mori.utils.intmath import cdiv

BLOCK = 256


@triton.jit(do_not_specialize=["slots", "known"], do_not_specialize_on_alignment=["ids", "weights"])
def remap_ids(
    ids: tl.tensor, weights: tl.tensor, table: tl.tensor, flag: tl.tensor, new_ids: tl.tensor, new_weights: tl.tensor,
    slots: tl.tensor, known: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = slot < slots
    id = tl.load(ids + slot, inside, -1)
    new_id = tl.load(table + id, (id >= 0) & (id < known), -1)
    if flag is not None:
        # A real expert with a NaN weight makes the token's sum NaN, and needs no launch after the combine.
        bad = id >= known
        new_id = tl.where(bad, 0, new_id)
        weight = tl.load(weights + slot, inside).to(tl.float32)
        tl.store(new_weights + slot, tl.where(bad, float("nan"), weight), inside)
        tl.store(flag + 0 * slot, 1, bad)
    tl.store(new_ids + slot, new_id, inside)


class IdRemap:
    """Looks contiguous ids up in an int32 `table`. Negative ids become -1.

    With a `flag`, an id past the table sets it and makes its token NaN, and weights become float32.
    Without one such an id becomes -1, as suits stale rows, and the weights pass through.
    """

    def __init__(self, table: Tensor, dtype: torch.dtype, flag: Tensor | None) -> None:
        self._table, self._flag = table, flag
        kinds = product(ID_DTYPES, {torch.float32, dtype}) if flag is not None else [(torch.int32, torch.float32)]
        self._launches = {kind: Launch(remap_ids, (BLOCK,), num_warps=4) for kind in kinds}
        for id_dtype, weight_dtype in self._launches:  # compiled now, so never inside a step
            self(table.new_zeros(1, 1, dtype=id_dtype), table.new_zeros(1, 1, dtype=weight_dtype))

    def __call__(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        new_ids = torch.empty_like(ids, dtype=torch.int32)
        new_weights = weights if self._flag is None else torch.empty_like(weights, dtype=torch.float32)
        if slots := ids.numel():
            launch, grid = self._launches[ids.dtype, weights.dtype], (cdiv(slots, BLOCK), 1, 1)
            launch(grid, ids, weights, self._table, self._flag, new_ids, new_weights, slots, self._table.shape[0])
        return new_ids, new_weights
