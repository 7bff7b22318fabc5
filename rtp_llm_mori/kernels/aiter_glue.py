"""The launch before AITER's fused MoE, and the one after it.

AITER's sorter has one cell for each (row, expert) and indexes it with the id unchecked. So a row's
repeated ids are merged into their first slot, and all that must not run goes to a sentinel, which
the expert mask leaves out. With local experts 4 and 5, and thus sentinel 2:

    ids      [5,  9,   5, -1]   ->   [1,  2, 2, 2, 2]
    weights  [.5, .2, .3, nan]  ->   [.8, 0, 0, 0, 0]

The last column is spare, for releases that choose their kernels for one slot fewer than they get.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.routes import Counter
from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.sort import BAD_ID, OVERFLOW, live_rows
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.utils.intmath import cdiv

TILE = 4096  # elements that one program handles
COLUMNS = 256  # of AITER's results, which must be a multiple of this wide


@triton.jit(
    do_not_specialize=["ids", "weights", "count", "rows", "start", "span", "first", "experts", "real_rows", "counted"],
    do_not_specialize_on_alignment=["load"],
)
def merge_routes(
    ids: tl.tensor, weights: tl.tensor, count: tl.tensor,
    new_ids: tl.tensor, new_weights: tl.tensor, new_count: tl.tensor,
    rows: tl.tensor, start: tl.tensor, span: tl.tensor, first: tl.tensor, experts: tl.tensor,
    load: tl.tensor, real_rows: tl.tensor, counted: tl.tensor,
    TOP_K: tl.constexpr, NEW_K: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes every row of the span, since AITER's slot reduction looks ids up without knowing the count."""
    live = tl.minimum(live_rows(count, rows)[0] - start, span)
    row, slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    at, given = (start + row).to(tl.int64) * TOP_K + slot, (row < span) & (slot < TOP_K)
    found, weight = tl.load(ids + at, given, -1), tl.load(weights + at, given, 0).to(tl.float32)
    ours = (row < live) & (found >= first) & (found < first + experts)
    local = tl.where(ours, found - first, experts).to(tl.int32)
    if load is not None:
        tl.atomic_add(load + local, 1, ours & (local < counted) & (start + row < tl.load(real_rows)), sem="relaxed")

    same = local[:, :, None] == local[:, None, :]
    total = tl.sum(tl.where(same, weight[:, None, :], 0.0), 2)
    leads = tl.min(tl.where(same, slot[:, None, :], SLOTS), 2) == slot
    # On meeting a weight of 0, AITER's MX quantiser clears the row that the token's other experts read.
    runs = ours & leads & (total != 0)

    at, wanted = row * NEW_K + slot, (row < span) & (slot < NEW_K)
    tl.store(new_ids + at, tl.where(runs, local, experts), wanted)
    tl.store(new_weights + at, tl.where(runs, total, 0.0), wanted)
    # A row without experts is an everyday input for AITER, and no row at all is not.
    tl.store(new_count, tl.maximum(live, 1), tl.program_id(0) == 0)


@triton.jit
def _spoilt(
    ids: tl.tensor, flags: tl.tensor, row: tl.tensor, is_live: tl.tensor, overflow: tl.tensor, expert_num: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reports the faults of these rows, and says which must become NaN."""
    slot = tl.arange(0, SLOTS)[None, :]
    found = tl.load(ids + row * TOP_K + slot, is_live & (slot < TOP_K), -1)
    bad = tl.max((found >= expert_num).to(tl.int32), 1, keep_dims=True)
    tl.store(flags + BAD_ID, 1, tl.max(bad) > 0)
    tl.store(flags + OVERFLOW, 1, overflow)
    return is_live & (tl.where(overflow, 1, bad) > 0)


@triton.jit(do_not_specialize=["ids", "count", "flags", "rows", "start", "span", "expert_num"])
def deliver_results(
    results: tl.tensor, stride: tl.tensor, ids: tl.tensor, count: tl.tensor, out: tl.tensor, flags: tl.tensor,
    rows: tl.tensor, start: tl.tensor, span: tl.tensor, expert_num: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the live rows without their padding, or NaN for those with a fault."""
    live, overflow = live_rows(count, rows)
    live = tl.minimum(live - start, span)
    if tl.program_id(0) * ROWS < live:
        row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(results + row * stride + column, row < live).to(tl.float32)
        spoilt = _spoilt(ids, flags, start + row, row < live, overflow, expert_num, TOP_K, SLOTS)
        values = tl.where(spoilt, float("nan"), values)
        tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), (row < live) & (column < WIDTH))


@triton.jit(do_not_specialize=["ids", "count", "flags", "rows", "start", "span", "expert_num"])
def mark_faults(
    ids: tl.tensor, count: tl.tensor, out: tl.tensor, flags: tl.tensor,
    rows: tl.tensor, start: tl.tensor, span: tl.tensor, expert_num: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For results that are in `out` already. It touches only the rows with a fault."""
    live, overflow = live_rows(count, rows)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    spoilt = _spoilt(ids, flags, start + row, row < tl.minimum(live - start, span), overflow, expert_num, TOP_K, SLOTS)
    if tl.max(spoilt.to(tl.int32)) > 0:
        nan = tl.full((ROWS, COLUMNS), float("nan"), tl.float32).to(out.dtype.element_ty)
        for first in range(0, WIDTH, COLUMNS):
            tl.store(out + row * WIDTH + first + tl.arange(0, COLUMNS)[None, :], nan, spoilt)


class Glue:
    """One layer's launches. Each works on a span of rows from `start`.

    `out` holds just that span, so that offsets stay within the 32 bits that AMD's buffer stores take.
    """

    def __init__(self, placement: Placement, top_k: int, width: int, flags: Tensor, spare_slots: int = 1) -> None:
        self._placement, self._top_k, self._width, self._flags = placement, top_k, width, flags
        self._new_k = top_k + spare_slots
        self._slots = max(triton.next_power_of_2(self._new_k), 2)
        self._merged_rows, self._copied_rows = max(1, TILE // self._slots**2), TILE // COLUMNS
        self._launches: dict[tuple[object, ...], _Launches] = {}
        self._counter = Counter()

    def count_into(self, load: Tensor, real_rows: Tensor) -> None:
        self._counter = Counter(load, real_rows, len(load))
        self._launches.clear()

    def routes(self, rows: Rows, start: int, span: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, ids and count that AITER takes."""
        ids = rows.ids.new_empty((span, self._new_k), dtype=torch.int32)
        weights, count = torch.empty_like(ids, dtype=torch.float32), ids.new_empty(1)
        local, grid = self._placement.local, (cdiv(span, self._merged_rows), 1, 1)
        sizes = (rows.ids.shape[0], start, span, local.start, len(local))
        self._for(rows).merge(grid, rows.ids, rows.weights, rows.count, ids, weights, count, *sizes, *self._counter)
        return weights, ids, count

    def deliver(self, results: Tensor, rows: Rows, start: int, out: Tensor) -> None:
        span, stride = results.shape
        grid = (cdiv(span, self._copied_rows), stride // COLUMNS, 1)
        sizes = (rows.ids.shape[0], start, span, self._placement.expert_num)
        self._for(rows).deliver(grid, results, stride, rows.ids, rows.count, out, self._flags, *sizes)

    def mark(self, rows: Rows, start: int, out: Tensor) -> None:
        span = out.shape[0]
        sizes = (rows.ids.shape[0], start, span, self._placement.expert_num)
        self._for(rows).mark((cdiv(span, self._copied_rows), 1, 1), rows.ids, rows.count, out, self._flags, *sizes)

    def _for(self, rows: Rows) -> "_Launches":
        key = (rows.ids.dtype, rows.weights.dtype, rows.count is None)
        if key not in self._launches:
            shape = (self._top_k, self._slots, self._width, self._copied_rows, COLUMNS)
            merge = Launch(merge_routes, (self._top_k, self._new_k, self._slots, self._merged_rows))
            self._launches[key] = _Launches(merge, Launch(deliver_results, shape), Launch(mark_faults, shape))
        return self._launches[key]


class _Launches(NamedTuple):
    merge: Launch
    deliver: Launch
    mark: Launch
