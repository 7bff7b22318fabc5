"""Choosing the GEMMs' tiles from the shape, the load and the architecture."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from rtp_llm_mori.formats import Format
from rtp_llm_mori.kernels.layout import TALLEST_TILE
from rtp_llm_mori.kernels.target import Target


@dataclass(frozen=True)
class Tile:
    tokens: int
    outputs: int  # weight rows
    depth: int  # inputs in a step
    warps: int
    stages: int  # steps whose loads are in flight
    widths: int = 1  # with 2, an expert's last tile may be half as wide; with 3, a quarter
    bands: int = 1  # the tokens are multiplied in this many parts, which halves FP8's temporary sums
    tokens_left: bool = False  # the tokens are the left operand, which has 64 rows or more on Hopper
    descriptors: bool = False  # load through tensor descriptors
    persistent: bool = False  # one program a processor, which loads its next tile while it stores the last
    registers: int = 0  # a cap, so that more programs fit a processor
    drain: int = 0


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


def choose(problem: Problem, pairs: int) -> Tile:
    """The default for about this many local pairs."""
    load = pairs / max(problem.experts, 1)
    if not problem.target.hopper:
        tile = _portable(problem, load)
    else:
        # Sixty-four rows of the experts that are likely to get a token, for each processor.
        work = problem.experts * -math.expm1(-load) * problem.n / 64 / problem.processors
        tile = (_hopper_fp8 if problem.fp8 else _hopper_mxfp4 if problem.format is Format.MXFP4 else _hopper_dense)(
            problem, load, work
        )
    depth = max(tile.depth, problem.panel)
    while problem.k % depth:
        depth //= 2
    return replace(tile, depth=depth)


def _hopper_dense(problem: Problem, load: float, work: float) -> Tile:
    if load <= 8:
        return Tile(16, 64, 128, 4, 4) if work <= 2 else Tile(16, 64, 64, 4, 4)
    if load <= 24:
        return Tile(64, 128, 64, 4, 3, widths=3)
    if load <= 80:
        return Tile(128, 128, 64, 4, 3, widths=3)
    if load >= 384 and not problem.gated:
        return Tile(128, 256, 64, 8, 3, tokens_left=True, descriptors=True, persistent=True)
    return Tile(128, 256, 64, 8, 4, widths=2, tokens_left=True, descriptors=True)


def _hopper_mxfp4(problem: Problem, load: float, work: float) -> Tile:
    if load <= 5:
        return Tile(8, 32, 256, 2, 4) if work <= 4 else Tile(8, 64, 128, 2, 3)
    if load <= 24:
        return Tile(32, 128, 128, 4, 3, widths=2, registers=128)
    if load <= 64:
        return Tile(64, 128, 128, 4, 3, widths=3)
    return Tile(128, 128, 64, 8, 4, widths=3, registers=128)


def _hopper_fp8(problem: Problem, load: float, work: float) -> Tile:
    if load <= 8:
        return Tile(16, 128, 128, 4, 4)
    if load <= 80:
        return Tile(64, 128, 128, 4, 4, tokens_left=True)
    return Tile(128, 128, 128, 4, 3, widths=2, bands=2, tokens_left=True, descriptors=True)


def _portable(problem: Problem, load: float) -> Tile:
    if load <= 8:
        return Tile(16, 64, 128, 4, 2)
    if load <= 48:
        return Tile(64, 128, 64, 4, 2, widths=2)
    return Tile(128, 128, 64, 4, 2)


def refusal(problem: Problem, tile: Tile) -> str | None:
    """Why this tile cannot be launched, if it cannot."""
    hopper, mxfp4 = problem.target.hopper, problem.format is Format.MXFP4
    narrowest = min(tile.tokens >> max(tile.widths - 1, 0), tile.tokens // max(tile.bands, 1))
    bytes_a_value = 1 if problem.fp8 else 2
    step_bytes = tile.depth * (tile.tokens * bytes_a_value + tile.outputs * (17 / 32 if mxfp4 else bytes_a_value))
    buffers = tile.stages if hopper else max(tile.stages - (problem.target.shared_bytes <= 99 * 1024), 1)
    staging = tile.tokens * tile.outputs if tile.persistent else 0
    sizes = (tile.tokens, tile.outputs, tile.depth, tile.warps)
    rules = {
        "tokens, outputs, depth and warps must be powers of two": all(n > 0 and not n & (n - 1) for n in sizes),
        "warps must be at most 8, stages 2 to 8, widths 1 to 3 and bands 1 or 2": (
            tile.warps <= 8 and 2 <= tile.stages <= 8 and 1 <= tile.widths <= 3 and tile.bands in (1, 2)
        ),
        "the narrowest tile needs 16 tokens, or 8 on Hopper with under 4 warps": (
            narrowest >= (8 if hopper and tile.warps < 4 else 16)
        ),
        f"outputs must be 16 a warp or more, and at most {TALLEST_TILE}": 16 * tile.warps
        <= tile.outputs
        <= TALLEST_TILE,
        f"depth must be a multiple of {problem.panel} that divides {problem.k}": (
            tile.depth >= problem.panel and problem.k % tile.depth == 0
        ),
        "FP8 takes at most 128 outputs and a depth of 128": not problem.fp8 or max(tile.outputs, tile.depth) <= 128,
        "MXFP4 takes neither tokens_left, bands, descriptors nor persistent": not mxfp4
        or not (tile.tokens_left or tile.bands > 1 or tile.descriptors or tile.persistent),
        "descriptors, persistent and registers are for Hopper": hopper
        or not (tile.descriptors or tile.persistent or tile.registers),
        f"descriptors need a depth of {problem.panel}": not tile.descriptors or tile.depth == problem.panel,
        "a persistent tile has one width": not tile.persistent or tile.widths == 1,
        "registers must be 0, or 64 to 255": tile.registers == 0 or 64 <= tile.registers <= 255,
        "its sums need more than 128 registers a thread": tile.tokens * tile.outputs
        <= 128 * tile.warps * problem.target.lanes,
        "it needs too much shared memory": buffers * step_bytes + staging + 2048 <= problem.target.shared_bytes,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def candidates(problem: Problem, pairs: int) -> list[Tile]:
    """The defaults of this load and of those around it, then their close relatives."""
    seeds = list(dict.fromkeys(choose(problem, max(1, round(pairs * factor))) for factor in (1, 2, 0.5, 4, 0.25)))
    relatives = [
        replace(seed, **change)
        for seed in seeds[:2]
        for change in (
            {"stages": seed.stages + 1},
            {"stages": seed.stages - 1},
            {"outputs": seed.outputs * 2},
            {"outputs": seed.outputs // 2},
            {"depth": seed.depth * 2},
            {"depth": seed.depth // 2},
            {"warps": seed.warps * 2},
            {"warps": seed.warps // 2},
            {"tokens": seed.tokens * 2},
            {"tokens": seed.tokens // 2},
            {"widths": seed.widths % 3 + 1},
            {"outputs": seed.outputs * 2, "warps": seed.warps * 2},
            {"descriptors": not seed.descriptors},
        )
    ]
    return [tile for tile in dict.fromkeys(seeds + relatives) if refusal(problem, tile) is None]
