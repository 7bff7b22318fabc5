"""Choosing a GEMM's tile from the matrix, the load and the architecture. Hopper's come from timings on an H200."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from rtp_llm_mori.formats import Format
from rtp_llm_mori.kernels.layout import TALLEST_TILE
from rtp_llm_mori.kernels.target import Decode, Target


@dataclass(frozen=True)
class Tile:
    tokens: int
    outputs: int  # weight rows
    depth: int  # inputs in a step
    warps: int
    stages: int  # steps whose loads are in flight
    widths: int = 1  # with 2, an expert's last tile may be half as wide; with 3, a quarter
    bands: int = 1  # the tokens are multiplied in this many parts, which shrinks FP8's temporary sums
    tokens_left: bool = False  # the tokens are the left operand, of which wgmma takes 64 rows
    descriptors: bool = False  # load through tensor descriptors
    persistent: bool = False  # one program a processor, which loads its next tile while it stores the last
    registers: int = 0  # a cap, so that more programs fit a processor


class Problem(NamedTuple):
    """One matrix on one card."""

    target: Target
    processors: int
    format: Format
    experts: int
    n: int  # repacked weight rows
    k: int  # padded inputs
    panel: int
    gated: bool

    @property
    def fp8(self) -> bool:
        return self.format in (Format.FP8_BLOCK, Format.FP8_CHANNEL)


Ladder = list[tuple[float, Tile]]  # tiles from the narrowest up, each with the most pairs an expert that it suits


def choose(problem: Problem, pairs: int) -> Tile:
    """The default for about this many local pairs."""
    load = pairs / max(problem.experts, 1)
    # The weight rows that each processor has to read: those of the experts that are likely to get a token.
    rows = problem.experts * -math.expm1(-load) * problem.n / problem.processors

    def programs(tile: Tile) -> float:
        return rows / tile.outputs * math.ceil(load / tile.tokens)

    ladder = _ladder(problem, rows)
    suited = next(rung for rung, (most, _) in enumerate(ladder) if load <= most)
    # A wide tile that leaves processors idle loses to a narrower one.
    tile = next((tile for _, tile in ladder[suited::-1] if programs(tile) >= 0.9), ladder[0][1])
    depth = max(tile.depth, problem.panel)
    while depth > problem.panel and -problem.k % depth > problem.k / 14:  # the last step is padded
        depth //= 2
    tile = replace(tile, depth=depth)
    if problem.target.hopper and problem.format is not Format.MXFP4 and programs(tile) <= 1 and problem.k >= 32 * depth:
        # A long program with a processor to itself must keep enough bytes in flight alone.
        tile = replace(
            tile, stages=min(8, int(196 * 1024 // _step_bytes(problem, tile)) - tile.persistent), registers=0
        )
    return tile


def has_handoff(target: Target, format: Format, pairs: int, gate_up: Tile, down: Tile) -> bool:
    """Whether the down GEMM starts on each expert as soon as its rows are there."""
    # A few tiles that are bound by memory end together anyway.
    worthwhile = format is Format.MXFP4 or pairs >= 16
    return target.hopper and worthwhile and not gate_up.persistent and not down.persistent


def _ladder(problem: Problem, rows: float) -> Ladder:
    if not problem.target.hopper:
        return _portable(problem)
    if problem.format is Format.MXFP4:
        return _hopper_mxfp4(problem, rows)
    return _hopper_fp8(problem, rows) if problem.fp8 else _hopper_dense(problem, rows)


def _hopper_dense(problem: Problem, rows: float) -> Ladder:
    wide = Tile(128, 256, 64, 8, 4, widths=2, tokens_left=True)
    flowing = Tile(128, 256, 64, 8, 3, tokens_left=True, descriptors=True, persistent=True)
    # Long rows must not fall back on this one, which keeps too few bytes in flight.
    tiny = [(2 if rows < 104 else 0, Tile(8, 32, 64, 2, 5))] if problem.k <= 2048 else []
    return [
        *tiny,
        # Few programs, or long ones that end alone, need more bytes in flight.
        (5, Tile(16, 64, 128 if rows < 104 or problem.k > 4096 else 64, 4, 4)),
        (24, Tile(64, 128, 64, 4, 4, widths=3)),
        (32, Tile(128, 128, 64, 4, 3, widths=3)),
        (384, wide),
        (math.inf, wide if problem.gated else flowing),
    ]


def _hopper_fp8(problem: Problem, rows: float) -> Ladder:
    middle = Tile(64, 128, 128, 4, 3, tokens_left=True, registers=168)
    return [
        (2 if rows < 256 else 0, Tile(8, 64, 128, 2, 4)),
        (5, Tile(16, 128, 128, 4, 4 if problem.k > 1024 else 3)),
        (14, Tile(32, 128, 128, 4, 3, widths=2)),
        (40 if problem.gated else 0, middle),  # it gathers its rows, which saves copying them
        (56, replace(middle, descriptors=True)),
        (math.inf, Tile(128, 128, 128, 4, 3, widths=2, bands=2, tokens_left=True, descriptors=True)),
    ]


def _hopper_mxfp4(problem: Problem, rows: float) -> Ladder:
    """Decoding is bound by instructions, and one warp issues few: the fewer the rows, the fewer each gets."""
    wide = (math.inf, Tile(128, 128, 128, 8, 3, widths=3, registers=128))
    if rows < 192 and problem.k > 4096:
        return [(5, Tile(8, 16, 512, 1, 5 if rows < 64 else 3)), (96, Tile(32, 64, 256, 4, 3, widths=2)), wide]
    few = Tile(8, 16, 256, 1, 4) if rows < 48 else Tile(8, 32, 256, 2, 4)
    return [
        (2 if rows < (400 if problem.gated or problem.k < 1024 else 700) else 0, few),
        (2 if rows > 512 else 0, Tile(8, 64, 128, 2, 3)),  # more of these fit a processor than of the next
        (5, Tile(16, 64, 128, 2, 3, widths=2)),
        (24, Tile(32, 128, 128, 4, 3, widths=2, registers=128)),
        (112, Tile(64, 128, 128, 4, 3, widths=3, registers=168)),
        wide,
    ]


def _portable(problem: Problem) -> Ladder:
    """For AMD, from the compiled code's registers and LDS. They also fit other NVIDIA cards."""
    if problem.format is Format.MXFP4:
        # Each warp decodes 16 rows or more of its own, so that decoded weights stay in its registers.
        return [
            (8, Tile(16, 64, 256, 4, 2)),
            (24, Tile(32, 128, 128, 4, 2, widths=2)),
            (96 if problem.target.decode is Decode.NATIVE else math.inf, Tile(64, 256, 128, 4, 2, widths=2)),
            (math.inf, Tile(128, 256, 64, 8, 2)),
        ]
    # With the tokens on the left, a lane holds sums of few tokens, and so needs few of their FP8 scales.
    return [
        (8, Tile(16, 64, 128, 4, 2, tokens_left=True)),
        (48, Tile(64, 128, 64, 4, 2, widths=2, tokens_left=True)),
        (math.inf, Tile(128, 128 if problem.fp8 else 256, 64, 8, 2, tokens_left=True)),
    ]


def _step_bytes(problem: Problem, tile: Tile) -> float:
    token_bytes = 1 if problem.fp8 else 2
    weight_bytes = 17 / 32 if problem.format is Format.MXFP4 else token_bytes
    return tile.depth * (tile.tokens * token_bytes + tile.outputs * weight_bytes)


def _shared_bytes(problem: Problem, tile: Tile) -> float:
    """An estimate, to keep the tuner from the hopeless; the compiler has the last word."""
    buffers = tile.stages - (not problem.target.hopper)
    return buffers * _step_bytes(problem, tile) + tile.persistent * tile.tokens * tile.outputs


def refusal(problem: Problem, tile: Tile) -> str | None:
    """Why this tile cannot be launched, if it cannot."""
    target, mxfp4 = problem.target, problem.format is Format.MXFP4
    if not all(size > 0 and not size & (size - 1) for size in (tile.tokens, tile.outputs, tile.depth, tile.warps)):
        return "tokens, outputs, depth and warps must be powers of two"
    if not (tile.warps <= 8 and 2 <= tile.stages <= 8 and 1 <= tile.widths <= 3 and 1 <= tile.bands <= 2):
        return "warps must be at most 8, stages 2 to 8, widths 1 to 3 and bands 1 or 2"
    narrowest = tile.tokens // max(2 ** (tile.widths - 1), tile.bands)
    broken = {
        "its narrowest width must be 16 tokens, or 8 on Hopper with under 4 warps": (
            narrowest < (8 if target.hopper and tile.warps < 4 else 16)
        ),
        f"outputs must be at least 16 a warp and at most {TALLEST_TILE}": (
            not 16 * tile.warps <= tile.outputs <= TALLEST_TILE
        ),
        f"depth must be {problem.panel} to 1024": not problem.panel <= tile.depth <= 1024,
        "FP8 takes at most 128 outputs and a depth of 128": problem.fp8 and max(tile.outputs, tile.depth) > 128,
        "MXFP4 takes none of tokens_left, bands, descriptors and persistent": (
            mxfp4 and (tile.tokens_left or tile.bands > 1 or tile.descriptors or tile.persistent)
        ),
        "descriptors, persistent and registers are for Hopper": (
            not target.hopper and (tile.descriptors or tile.persistent or tile.registers > 0)
        ),
        f"descriptors need a depth of {problem.panel} and at most 256 tokens": (
            tile.descriptors and (tile.depth != problem.panel or tile.tokens > 256)
        ),
        "a persistent tile has one width": tile.persistent and tile.widths > 1,
        "registers must be 0, or 96 to 255": tile.registers != 0 and not 96 <= tile.registers <= 255,
        "its sums need too many registers": (
            tile.tokens * tile.outputs > (tile.registers or 256) // 2 * tile.warps * target.lanes
        ),
        "it needs too much shared memory": _shared_bytes(problem, tile) > target.shared_bytes,
    }
    return next((rule for rule, is_broken in broken.items() if is_broken), None)


def candidates(problem: Problem, pairs: int) -> list[Tile]:
    """The defaults of this load and of those around it, then the close relatives of the first two."""
    seeds = list(dict.fromkeys(choose(problem, math.ceil(pairs * factor)) for factor in (1, 2, 0.5, 4, 0.25, 8)))
    relatives = [
        relative
        for seed in seeds[:2]
        for relative in (
            replace(seed, stages=seed.stages + 1),
            replace(seed, stages=seed.stages - 1),
            replace(seed, outputs=seed.outputs * 2),
            replace(seed, outputs=seed.outputs // 2),
            replace(seed, depth=seed.depth * 2),
            replace(seed, depth=seed.depth // 2),
            replace(seed, warps=seed.warps * 2),
            replace(seed, warps=seed.warps // 2),
            replace(seed, tokens=seed.tokens * 2),
            replace(seed, tokens=seed.tokens // 2),
            replace(seed, widths=seed.widths % 3 + 1),
            replace(seed, outputs=seed.outputs * 2, warps=seed.warps * 2),
            replace(seed, outputs=seed.outputs // 2, warps=seed.warps // 2),
            replace(seed, descriptors=not seed.descriptors),
        )
    ]
    return [tile for tile in dict.fromkeys(seeds + relatives) if refusal(problem, tile) is None]
