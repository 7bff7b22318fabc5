"""Mapping expert ids to slots, counting them and adding a shared expert's, in one launch."""

from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.runtime import pdl
from rtp_llm_mori.kernels.runtime.arch import target_of
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.spec.id_map import IdMap
from rtp_llm_mori.spec.layer_spec import probe
from rtp_llm_mori.spec.rows import ID_DTYPES
from rtp_llm_mori.utils.intmath import cdiv

_MOST_HELD = 512


@triton.jit
def map_and_count(
    id: tl.tensor, is_real: tl.tensor, table: tl.tensor, counts: tl.tensor, known: tl.tensor
) -> tl.tensor:
    """The table's entry for each id below `known`, and -1 for the others."""
    is_known = (id >= 0) & (id < known)
    slot = tl.load(table + id, is_known, -1)
    if counts is not None:
        tl.atomic_add(counts + id, 1, is_known & is_real, sem="relaxed")
    return slot


# With no pointer known to be aligned, each thread takes one slot, and nothing is shuffled between layouts.
@triton.jit(
    do_not_specialize=["size", "first_row", "sharers"],
    do_not_specialize_on_alignment=["ids", "weights", "shared_weights", "slots", "new_weights"],
)
def map_ids(
    ids: tl.tensor, weights: tl.tensor, shared_weights: tl.tensor, slots: tl.tensor, new_weights: tl.tensor,
    table: tl.tensor, counts: tl.tensor, real_rows: tl.tensor, first_row: tl.tensor,
    shared_slots: tl.tensor, flag: tl.tensor, size: tl.tensor, sharers: tl.tensor,
    EXPERTS: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, row, column = at < size, at // WIDTH, at % WIDTH
    routed = inside & (column < TOP_K)
    if HELD:  # in registers, so that no load waits for the ids; it changes only while the device is idle
        entries = tl.load(table + tl.arange(0, HELD), tl.arange(0, HELD) < EXPERTS, cache_modifier=".cg")
    pdl.wait(PDL)
    pdl.release(PDL)

    id = tl.load(ids + row * TOP_K + column, routed, -1)
    weight = tl.load(weights + row * TOP_K + column, routed, 1.0).to(tl.float32)
    is_real = first_row + row < tl.load(real_rows)
    if shared_weights is not None:
        weight = tl.where(routed, weight, tl.load(shared_weights + row, inside).to(tl.float32))
    empty = -1 if shared_slots is None else tl.where(routed, -1, tl.load(shared_slots + row % sharers))
    is_known, bad = (id >= 0) & (id < EXPERTS), id >= EXPERTS
    expert = tl.where(is_known, id, 0).to(tl.int32)
    home = tl.gather(entries, expert, 0) if HELD else tl.load(table + expert)
    # A real expert with a NaN weight makes the token's sum NaN, and needs no launch after the combine.
    tl.store(slots + at, tl.where(is_known, home, tl.where(bad, 0, empty)), inside)
    tl.store(new_weights + at, tl.where(bad, float("nan"), weight), inside)
    tl.store(flag + 0 * at, 1, bad)
    tl.atomic_add(counts + expert, 1, is_known & is_real, sem="relaxed")


class MapIds:
    """Gives int32 slots and float32 weights. An id past the table sets `flag` and makes its token NaN."""

    def __init__(
        self, id_map: IdMap, top_k: int, shared_slots: Tensor | None, dtype: torch.dtype, flag: Tensor
    ) -> None:
        self._shared_slots, self._flag = shared_slots, flag
        self._width, self._sharers = (top_k, 0) if shared_slots is None else (top_k + 1, len(shared_slots))
        floats = {torch.float32, dtype}
        kinds = product(ID_DTYPES, floats, [None, *floats] if self._sharers else [None])
        target, experts = target_of(probe(id_map.table.device).arch), len(id_map.table)
        self._block = target.warp_size
        held = triton.next_power_of_2(experts) if target.hopper and experts <= _MOST_HELD else 0
        constants = (experts, held, top_k, self._width, self._block, target.hopper)
        options = {"launch_pdl": True} if target.hopper else {}
        self._launches = {kind: Launch(map_ids, constants, num_warps=1, **options) for kind in kinds}
        for id_dtype, weight_dtype, shared_dtype in self._launches:  # compiled now, so never inside a step
            ids = id_map.table.new_full((1, top_k), -1, dtype=id_dtype)
            shared_weights = None if shared_dtype is None else ids.new_zeros(1, dtype=shared_dtype)
            self(id_map, torch.zeros_like(ids, dtype=weight_dtype), ids, shared_weights)

    def __call__(
        self, id_map: IdMap, weights: Tensor, ids: Tensor, shared_weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        slots = ids.new_empty((ids.shape[0], self._width), dtype=torch.int32)
        new_weights = torch.empty_like(slots, dtype=torch.float32)
        if size := slots.numel():
            launch = self._launches[ids.dtype, weights.dtype, None if shared_weights is None else shared_weights.dtype]
            tensors = (ids, weights, shared_weights, slots, new_weights, *id_map, self._shared_slots, self._flag)
            launch((cdiv(size, self._block), 1, 1), *tensors, size, self._sharers)
        return new_weights, slots
