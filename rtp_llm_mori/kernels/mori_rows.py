"""The launch before MoRI's dispatch, and the one after it. `routers/mori/packing.py` has the same in plain torch."""

import triton
import triton.language as tl

from rtp_llm_mori.kernels.expert_map import map_and_count
from rtp_llm_mori.kernels.tag import TAG_INTS, WORDS, differs, tag_words

PACKED_ROWS = 8  # by each program
WIDEST = 8192  # values that a program has in flight


@triton.jit(
    do_not_specialize=["tokens", *TAG_INTS, "first_row", "known"],
    do_not_specialize_on_alignment=["ids", "weights", "scales", "version", "slots", "counts", "real_rows"],
)
def pack_routes(
    ids: tl.tensor, weights: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
    layer: tl.tensor, tokens_per_rank: tl.tensor, version: tl.tensor, table: tl.tensor, bad_id: tl.tensor,
    slots: tl.tensor, counts: tl.tensor, real_rows: tl.tensor, first_row: tl.tensor, known: tl.tensor,
    new_ids: tl.tensor, new_weights: tl.tensor, labels: tl.tensor,
    TOP_K: tl.constexpr, SCALES: tl.constexpr, LABEL: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    slot = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    at, inside = row * TOP_K + slot, (row < tokens) & (slot < TOP_K)
    id, weight = tl.load(ids + at, inside, -1), tl.load(weights + at, inside).to(tl.float32)
    tag = tag_words(layer, tokens_per_rank, version, 0)
    # A real expert with a NaN weight makes the token's sum NaN, and needs no launch after the combine.
    bad = id >= known
    if slots is not None:
        id = map_and_count(id, first_row + row + 0 * slot < tl.load(real_rows), slots, counts, known)
    id = tl.maximum(tl.where(bad, 0, id), -1).to(tl.int32)
    if table is not None:
        id = tl.load(table + id, id >= 0, -1)
    tl.store(new_ids + at, id, inside)
    tl.store(new_weights + at, tl.where(bad, float("nan"), weight), inside)
    tl.store(bad_id + 0 * at, 1, bad)
    tl.store(labels + row * LABEL + tl.arange(0, WORDS)[None, :], tag[None, :], row < tokens)
    if scales is not None:
        after_tag = (labels + row * LABEL + WORDS).to(tl.pointer_type(scales.dtype.element_ty))
        for start in range(0, SCALES, 128):
            column = start + tl.arange(0, 128)[None, :]
            wanted = (row < tokens) & (column < SCALES)
            tl.store(after_tag + column, tl.load(scales + row * SCALES + column, wanted), wanted)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, WIDEST: tl.constexpr) -> None:
    TILE: tl.constexpr = min(triton.next_power_of_2(WIDTH), WIDEST)
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        tl.store(target + column, tl.load(source + column, column < WIDTH), column < WIDTH)


@triton.jit(do_not_specialize=["bound", *TAG_INTS], do_not_specialize_on_alignment=["count", "version"])
def unpack_rows(
    x: tl.tensor, weights: tl.tensor, ids: tl.tensor, labels: tl.tensor, count: tl.tensor, bound: tl.tensor,
    layer: tl.tensor, tokens_per_rank: tl.tensor, version: tl.tensor, table: tl.tensor, mismatches: tl.tensor,
    new_x: tl.tensor, new_weights: tl.tensor, new_ids: tl.tensor, scales: tl.tensor, results: tl.tensor,
    FIRST_LOCAL: tl.constexpr, TOP_K: tl.constexpr, SCALES: tl.constexpr, LABEL: tl.constexpr,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, WIDEST: tl.constexpr,
) -> None:  # fmt: skip
    tag, slot = tag_words(layer, tokens_per_rank, version, 0), tl.arange(0, triton.next_power_of_2(TOP_K))
    for index in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        theirs = tl.load(labels + row * LABEL + tl.arange(0, WORDS))
        at, inside = row * TOP_K + slot, slot < TOP_K
        id, weight = tl.load(ids + at, inside, -1), tl.load(weights + at, inside)
        _copy(x + row * WIDTH, new_x + row * WIDTH, WIDTH, WIDEST)
        if scales is not None:
            after_tag = (labels + row * LABEL + WORDS).to(tl.pointer_type(scales.dtype.element_ty))
            _copy(after_tag, scales + row * SCALES, SCALES, WIDEST)
        if table is not None:
            id = tl.load(table + id, id >= 0, -1)
        foreign = differs(tag, theirs, mismatches)
        tl.store(new_ids + at, tl.where(foreign, tl.where(slot == 0, FIRST_LOCAL, -1), id), inside)
        tl.store(new_weights + at, tl.where(foreign, float("nan"), weight), inside)
        if index >= bound:  # no executor will see this row, and combine will read its result
            for start in range(0, HIDDEN, 1024):
                column = start + tl.arange(0, 1024)
                tl.store(results + row * HIDDEN + column, tl.full((1024,), float("nan"), tl.float32), column < HIDDEN)
