"""Writing a round's tag and checking other ranks', without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.kernels.runtime.launch import Launch
from rtp_llm_mori.spec.tag import REFUSED, TAG_WORDS, Tag
from rtp_llm_mori.utils.intmath import cdiv

TILE = 2048  # values that a program moves at once
WORDS = tl.constexpr(TAG_WORDS)
_REFUSED = tl.constexpr(REFUSED)
_MOST_PROGRAMS = 64  # of a kernel that nearly always has nothing to do
TAG_INTS = ["layer", "tokens_per_rank"]  # arguments that must not select a variant


@triton.jit
def tag_words(layer: tl.tensor, tokens_per_rank: tl.tensor, version: tl.tensor, held: tl.tensor) -> tl.tensor:
    word = tl.arange(0, WORDS)
    return tl.where(word < 2, tl.where(word == 0, layer, tokens_per_rank), tl.where(word == 2, tl.load(version), held))


@triton.jit
def differs(mine: tl.tensor, theirs: tl.tensor, mismatches: tl.tensor) -> tl.tensor:
    """Whether two tags differ. The words that do are stored as `ErrorFlags.mismatches` has them."""
    both = mine.to(tl.int64) << 32 | theirs.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(mismatches + tl.arange(0, WORDS), both, (mine != theirs) & (theirs != _REFUSED))
    return tl.max((mine != theirs).to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=[*TAG_INTS, "held"], do_not_specialize_on_alignment=["version"])
def stamp(words: tl.tensor, layer: tl.tensor, tokens_per_rank: tl.tensor, version: tl.tensor, held: tl.tensor) -> None:
    words = words.to(tl.pointer_type(tl.int32))
    tl.store(words + tl.arange(0, WORDS), tag_words(layer, tokens_per_rank, version, held))


@triton.jit(do_not_specialize=["values"], do_not_specialize_on_alignment=["out"])
def void_unless_alike(
    tags: tl.tensor, mismatches: tl.tensor, out: tl.tensor, values: tl.tensor,
    RANK: tl.constexpr, RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    word, rank = tl.arange(0, WORDS), tl.arange(0, PADDED_RANKS)[:, None]
    mine = tl.load(tags + RANK * WORDS + word)
    everyone = tl.load(tags + tl.where(rank < RANKS, rank, RANK) * WORDS + word[None, :])
    lowest = tl.min(everyone, 0)
    if differs(mine, tl.where(lowest != mine, lowest, tl.max(everyone, 0)), mismatches):
        for tile in range(tl.program_id(0), tl.cdiv(values, TILE), tl.num_programs(0)):
            value = tl.cast(tile, tl.int64) * TILE + tl.arange(0, TILE)
            tl.store(out + value, tl.full((TILE,), float("nan"), tl.float32), value < values)


@triton.jit(do_not_specialize=["slice_rows", "share"])
def join_slices(
    slices: tl.tensor, mismatches: tl.tensor, out: tl.tensor, slice_rows: tl.tensor, share: tl.tensor,
    RANK: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, word = tl.program_id(0), tl.arange(0, WORDS)
    own = slices + slice_rows.to(tl.int64) * RANK * WIDTH
    source = slices + slice_rows.to(tl.int64) * (row // share) * WIDTH
    mine = tl.load(own.to(tl.pointer_type(tl.int32)) + word)
    theirs = tl.load(source.to(tl.pointer_type(tl.int32)) + word)
    foreign = differs(mine, theirs, mismatches)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(source + (HEAD + row % share).to(tl.int64) * WIDTH + column, column < WIDTH)
    values = tl.where(foreign, tl.full((TILE,), float("nan"), tl.float32).to(values.dtype), values)
    tl.store(out + row.to(tl.int64) * WIDTH + column, values, column < WIDTH)


class Stamp:
    """Writes a tag to the first bytes of a tensor."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._launch = Launch(stamp, (), num_warps=1)
        version = torch.zeros(1, dtype=torch.int32, device=device)
        self(version.new_empty(TAG_WORDS).view(dtype), Tag(0, 0, version))  # compiled now, so never inside a step

    def __call__(self, target: Tensor, tag: Tag) -> None:
        self._launch((1, 1, 1), target, *tag[:TAG_WORDS])


class VoidUnlessAlike:
    """Makes `out` NaN, and reports why, unless all ranks' `tags` are this one's."""

    def __init__(self, rank: int, ranks: int, mismatches: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self._mismatches = mismatches
        self._launch = Launch(void_unless_alike, (rank, ranks, triton.next_power_of_2(ranks), TILE), num_warps=4)
        tags = torch.zeros(ranks, TAG_WORDS, dtype=torch.int32, device=device)
        self(tags, tags.new_empty(1, dtype=dtype))

    def __call__(self, tags: Tensor, out: Tensor) -> None:
        grid = (min(out.numel() // TILE + 1, _MOST_PROGRAMS), 1, 1)
        self._launch(grid, tags, self._mismatches, out, out.numel())


class JoinSlices:
    """Copies `share` rows of each of the `[members, rows, H]` slices to `out`; NaN where the tag is not this rank's.

    A slice begins with `head` rows that hold its tag.
    """

    def __init__(
        self, rank: int, head: int, width: int, mismatches: Tensor, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._mismatches = mismatches
        self._launch = Launch(join_slices, (rank, head, width, TILE), num_warps=4)
        slices = torch.zeros(rank + 1, 2 * head, width, dtype=dtype, device=device)
        self(slices, 1, slices.new_empty(1, width))

    def __call__(self, slices: Tensor, share: int, out: Tensor) -> None:
        grid = (out.shape[0], cdiv(out.shape[1], TILE), 1)
        self._launch(grid, slices, self._mismatches, out, slices.shape[1], share)
