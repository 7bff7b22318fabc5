"""Cutting each expert's sorted pairs into tiles, and finding a program's tile from the counts alone."""

# Triton evaluates annotations, so the tuples that its loops build cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

GROUP = tl.constexpr(16)  # token tiles of one expert that sweep its weights together, and so share the L2 cache


@triton.jit
def load_counts(routes: tl.tensor, BINS: tl.constexpr, WARP_SIZE: tl.constexpr) -> tl.tuple:
    """In pieces as wide as a warp, so that each warp sums them for itself and none waits for another."""
    counts = ()
    for piece in tl.static_range(BINS // WARP_SIZE):
        counts += (tl.load(routes + piece * WARP_SIZE + tl.arange(0, WARP_SIZE), cache_modifier=".cg"),)
    return counts


@triton.jit
def locate(index: tl.tensor, counts: tl.tuple, BLOCK_M: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tuple:
    """How many tiles there are, and where this one lies.

    That is: its expert, the expert's pairs, its first sorted pair, the expert's pairs from there on, and which of
    the BLOCKS across a row it is.
    """
    # Unsigned numbers divide in fewer instructions.
    index = tl.cast(index, tl.uint32)
    row, total = index // BLOCKS, tl.cast(0, tl.uint32)
    none = tl.zeros(counts[0].shape, tl.uint32)
    expert, start, passed_rows, pairs = none, none, none, none
    for piece in tl.static_range(len(counts)):
        count = counts[piece].to(tl.uint32)
        rows = (count + (BLOCK_M - 1)) // BLOCK_M
        ends = total + tl.cumsum(rows)
        total += tl.sum(rows)
        passed = ends <= row
        expert += passed.to(tl.uint32)
        start += tl.where(passed, count, 0)
        passed_rows += tl.where(passed, rows, 0)
        pairs += tl.where(~passed & (ends - rows <= row), count, 0)
    expert, start, passed_rows, pairs = tl.sum(expert), tl.sum(start), tl.sum(passed_rows), tl.sum(pairs)
    group = (row - passed_rows) // GROUP * GROUP
    height = tl.maximum(tl.minimum((pairs + (BLOCK_M - 1)) // BLOCK_M - group, GROUP), 1)
    within = index - (passed_rows + group) * BLOCKS
    skipped = (group + within % height) * BLOCK_M
    place = (expert, pairs, start + skipped, pairs - skipped, within // height)
    return (total * BLOCKS).to(tl.int32), [part.to(tl.int32) for part in place]
