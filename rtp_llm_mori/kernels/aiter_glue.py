"""The launch before AITER's fused MoE, and the one after it.

AITER's sorter has one cell for each (row, expert) and indexes it with the id unchecked. So a row's
repeated ids are merged into their first slot, and all that must not run goes to a sentinel, which
the expert mask leaves out. With local experts 4 and 5, and thus sentinel 2:

    ids      [5,  9,   5, -1]   ->   [1,  2, 2, 2, 2]
    weights  [.5, .2, .3, nan]  ->   [.8, 0, 0, 0, 0]

The last column is extra: given a mask, AITER chooses its kernels for one slot fewer than it gets.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.kernels.sort import BAD_ID, OVERFLOW, live_rows
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.utils.intmath import cdiv

TILE = 4096  # elements that one program handles
COLUMNS = 256  # of the results, which must be a multiple of this wide


@triton.jit(do_not_specialize=["ids", "weights", "count", "rows", "start", "span", "first", "experts"])
def merge_routes(
    ids: tl.tensor, weights: tl.tensor, count: tl.tensor,
    new_ids: tl.tensor, new_weights: tl.tensor, new_count: tl.tensor,
    rows: tl.tensor, start: tl.tensor, span: tl.tensor, first: tl.tensor, experts: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes every row of the span, since AITER's slot reduction looks ids up without knowing the count."""
    live = tl.minimum(live_rows(count, rows)[0] - start, span)
    row, slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    at, given = (start + row).to(tl.int64) * TOP_K + slot, (row < span) & (slot < TOP_K)
    found, weight = tl.load(ids + at, given, -1), tl.load(weights + at, given, 0).to(tl.float32)
    ours = (row < live) & (found >= first) & (found < first + experts)
    local = tl.where(ours, found - first, experts).to(tl.int32)

    same = local[:, :, None] == local[:, None, :]
    total = tl.sum(tl.where(same, weight[:, None, :], 0.0), 2)
    leads = tl.min(tl.where(same, slot[:, None, :], SLOTS), 2) == slot
    # On meeting a weight of 0, AITER's FP4 quantiser clears the row that the token's other experts read.
    runs = ours & leads & (total != 0)

    at, wanted = row * (TOP_K + 1) + slot, (row < span) & (slot <= TOP_K)
    tl.store(new_ids + at, tl.where(runs, local, experts), wanted)
    tl.store(new_weights + at, tl.where(runs, total, 0.0), wanted)
    # A row without experts is an everyday input for AITER, and no row at all is not.
    tl.store(new_count, tl.maximum(live, 1), tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["ids", "count", "flags", "rows", "start", "span", "expert_num"])
def deliver_results(
    results: tl.tensor, ids: tl.tensor, count: tl.tensor, out: tl.tensor, flags: tl.tensor,
    rows: tl.tensor, start: tl.tensor, span: tl.tensor, expert_num: tl.tensor,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the live rows, or NaN for those with a fault."""
    live, overflow = live_rows(count, rows)
    live = tl.minimum(live - start, span)
    if tl.program_id(0) * ROWS < live:
        row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        slot, column = tl.arange(0, SLOTS)[None, :], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        found = tl.load(ids + (start + row) * TOP_K + slot, (row < live) & (slot < TOP_K), -1)
        values = tl.load(results + row * WIDTH + column, row < live).to(tl.float32)
        bad = tl.max((found >= expert_num).to(tl.int32), 1, keep_dims=True)
        values = tl.where((bad > 0) | overflow, float("nan"), values)
        tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), row < live)
        tl.store(flags + BAD_ID, 1, tl.max(bad) > 0)
        tl.store(flags + OVERFLOW, 1, overflow)


class Glue:
    """One layer's two launches. Each works on `span` rows from `start`."""

    def __init__(self, placement: Placement, top_k: int, width: int, flags: Tensor) -> None:
        self._placement, self._top_k, self._width, self._flags = placement, top_k, width, flags
        self._slots = triton.next_power_of_2(top_k + 1)
        self._merged_rows, self._copied_rows = max(1, TILE // self._slots**2), TILE // COLUMNS
        self._launches: dict[tuple[object, ...], tuple[Launch, Launch]] = {}

    def routes(self, rows: Rows, start: int, span: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, ids and count that AITER takes."""
        ids = rows.ids.new_empty((span, self._top_k + 1), dtype=torch.int32)
        weights, count = torch.empty_like(ids, dtype=torch.float32), ids.new_empty(1)
        local, grid = self._placement.local, (cdiv(span, self._merged_rows), 1, 1)
        sizes = (rows.ids.shape[0], start, span, local.start, len(local))
        self._for(rows)[0](grid, rows.ids, rows.weights, rows.count, ids, weights, count, *sizes)
        return weights, ids, count

    def deliver(self, results: Tensor, rows: Rows, start: int, out: Tensor) -> None:
        """`out` begins at row `start`, so that offsets stay within the 32 bits that AMD's buffer stores take."""
        span = results.shape[0]
        grid = (cdiv(span, self._copied_rows), self._width // COLUMNS, 1)
        sizes = (rows.ids.shape[0], start, span, self._placement.expert_num)
        self._for(rows)[1](grid, results, rows.ids, rows.count, out, self._flags, *sizes)

    def _for(self, rows: Rows) -> tuple[Launch, Launch]:
        key = (rows.ids.dtype, rows.weights.dtype, rows.count is None)
        if key not in self._launches:
            self._launches[key] = (
                Launch(merge_routes, (self._top_k, self._slots, self._merged_rows)),
                Launch(deliver_results, (self._top_k, self._slots, self._width, self._copied_rows, COLUMNS)),
            )
        return self._launches[key]
