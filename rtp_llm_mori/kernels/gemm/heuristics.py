"""Choosing a GEMM's tile from the matrix, the load and the architecture. Hopper's come from timings on an H200."""

import math
from dataclasses import replace

import torch

from rtp_llm_mori.formats import Format
from rtp_llm_mori.formats.fp8 import Fp8
from rtp_llm_mori.kernels.gemm.portable_tiles import portable_tiles
from rtp_llm_mori.kernels.gemm.repack import TALLEST_TILE
from rtp_llm_mori.kernels.gemm.tile import GemmProblem, Tile, TileTable
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.spec.layer_spec import LayerSpec


def choose(problem: GemmProblem, pairs: int) -> Tile:
    """The default for about this many local pairs."""
    load = pairs / max(problem.experts, 1)
    # The weight rows that each SM has to read: those of the experts that are likely to get a token.
    rows = problem.experts * -math.expm1(-load) * problem.n / problem.num_sms

    def programs(tile: Tile) -> float:
        return rows / tile.block_n * math.ceil(load / tile.block_m)

    table = _tile_table(problem, rows)
    suited = next(row for row, (most, _) in enumerate(table) if load <= most)
    # A wide tile that leaves SMs idle loses to a narrower one.
    tile = next((tile for _, tile in table[suited::-1] if programs(tile) >= 0.9), table[0][1])
    block_k = max(tile.block_k, problem.panel)
    while block_k > problem.panel and -problem.k % block_k > problem.k / 14:  # the last step is padded
        block_k //= 2
    tile = replace(tile, block_k=block_k)
    if problem.target.hopper and not problem.format.packed and programs(tile) <= 1 and problem.k >= 32 * block_k:
        # A long program with an SM to itself must keep enough bytes in flight alone.
        tile = replace(
            tile, stages=min(8, int(196 * 1024 // _step_bytes(problem, tile)) - tile.persistent), registers=0
        )
    return tile


def has_handoff(target: Target, format: Format, pairs: int, gate_up: Tile, down: Tile) -> bool:
    """Whether the down GEMM starts on each expert as soon as its rows are there."""
    # A few tiles that are bound by memory end together anyway.
    worthwhile = format.packed or pairs >= 16
    return target.hopper and worthwhile and not gate_up.persistent and not down.persistent


def has_shortcuts(case: LayerSpec, *tiles: Tile) -> bool:
    """Whether the down GEMM writes a row's only local pair straight to the output."""
    config = case.config
    many_lone_pairs = config.moe_k < min(2 * case.placement.ep_size, 17)
    # The longer epilogue costs a short FP8 mainloop more than the sum saves.
    is_long = not isinstance(case.format, Fp8) or config.intermediate_size >= 2048
    return many_lone_pairs and is_long and min(tile.block_m for tile in tiles) >= 128 and case.dtype == torch.bfloat16


def _tile_table(problem: GemmProblem, rows: float) -> TileTable:
    if not problem.target.hopper:
        return portable_tiles(problem)
    if problem.format.packed:
        return _hopper_mxfp4(problem, rows)
    return _hopper_fp8(problem, rows) if problem.fp8 else _hopper_dense(problem, rows)


def _hopper_dense(problem: GemmProblem, rows: float) -> TileTable:
    wide = Tile(128, 256, 64, 8, 4, tail_sizes=2, swap_ab=False)
    flowing = Tile(128, 256, 64, 8, 3, swap_ab=False, descriptors=True, persistent=True)
    # Long rows must not fall back on this one, which keeps too few bytes in flight.
    tiny = [(2 if rows < 104 else 0, Tile(8, 32, 64, 2, 5))] if problem.k <= 2048 else []
    return [
        *tiny,
        # Few programs, or long ones that end alone, need more bytes in flight.
        (5, Tile(16, 64, 128 if rows < 104 or problem.k > 4096 else 64, 4, 4)),
        (24, Tile(64, 128, 64, 4, 4, tail_sizes=3)),
        (32, Tile(128, 128, 64, 4, 3, tail_sizes=3)),
        (384, wide),
        (math.inf, wide if problem.first else flowing),
    ]


def _hopper_fp8(problem: GemmProblem, rows: float) -> TileTable:
    middle = Tile(64, 128, 128, 4, 3, swap_ab=False, registers=168)
    return [
        (2 if rows < 256 else 0, Tile(8, 32, 128, 1, 4) if problem.first and rows < 104 else Tile(8, 64, 128, 2, 4)),
        (5, Tile(16, 128, 128, 4, 4 if problem.k > 1024 else 3)),
        (14, Tile(32, 128, 128, 4, 3, tail_sizes=2)),
        (40 if problem.first else 0, middle),  # it gathers its rows, which saves copying them
        (56, replace(middle, descriptors=True)),
        (math.inf, Tile(128, 128, 128, 4, 3, tail_sizes=2, m_splits=2, swap_ab=False, descriptors=True)),
    ]


def _hopper_mxfp4(problem: GemmProblem, rows: float) -> TileTable:
    """Decoding is bound by instructions, and one warp issues few: the fewer the rows, the fewer each gets."""
    wide = (math.inf, Tile(128, 128, 128, 8, 3, tail_sizes=4, registers=128))
    if rows < 192 and problem.k > 4096:
        return [(5, Tile(8, 16, 512, 1, 5 if rows < 64 else 3)), (96, Tile(32, 64, 256, 4, 3, tail_sizes=2)), wide]
    few = Tile(8, 16, 256, 1, 4) if rows < 48 else Tile(8, 32, 256, 2, 4)
    is_even = problem.k % 256 == 0
    if not is_even and rows < (200 if problem.first else 100):
        few = Tile(8, 32, 128, 2, 5)
    return [
        (2 if rows < (700 if is_even and not problem.first and problem.k >= 1024 else 400) else 0, few),
        (2 if rows > 512 else 0, Tile(8, 64, 128, 2, 3)),  # more of these fit an SM than of the next
        (5, Tile(16, 64, 128, 2, 3, tail_sizes=2)),
        (24, Tile(32, 128, 128, 4, 3, tail_sizes=2, registers=128)),
        (112, Tile(64, 128, 128, 4, 3, tail_sizes=3, registers=168)),
        wide,
    ]


def _step_bytes(problem: GemmProblem, tile: Tile) -> float:
    token_bytes = 1 if problem.fp8 else 2
    weight_bytes = problem.format.bits / 8
    return tile.block_k * (tile.block_m * token_bytes + tile.block_n * weight_bytes)


def _shared_bytes(problem: GemmProblem, tile: Tile) -> float:
    """An estimate, to keep the tuner from the hopeless; the compiler has the last word."""
    buffers = tile.stages - (not problem.target.hopper)
    return buffers * _step_bytes(problem, tile) + tile.persistent * tile.block_m * tile.block_n


def refusal(problem: GemmProblem, tile: Tile) -> str | None:
    """Why this tile cannot be launched, if it cannot."""
    target, packed = problem.target, problem.format.packed
    if not all(size > 0 and not size & (size - 1) for size in (tile.block_m, tile.block_n, tile.block_k, tile.warps)):
        return "block_m, block_n, block_k and warps must be powers of two"
    if not (tile.warps <= 8 and 2 <= tile.stages <= 8 and 1 <= tile.tail_sizes <= 5 and 1 <= tile.m_splits <= 2):
        return "warps must be at most 8, stages 2 to 8, tail_sizes 1 to 5 and m_splits 1 or 2"
    narrowest = tile.block_m // max((1, 2, 4, 4, 8)[tile.tail_sizes - 1], tile.m_splits)
    broken = {
        "its narrowest tail must be 16 tokens, or 8 on Hopper with under 4 warps": (
            narrowest < (8 if target.hopper and tile.warps < 4 else 16)
        ),
        f"block_n must be at least 16 a warp and at most {TALLEST_TILE}": (
            not 16 * tile.warps <= tile.block_n <= TALLEST_TILE
        ),
        f"block_k must be {problem.panel} to 1024": not problem.panel <= tile.block_k <= 1024,
        "FP8 takes a block_n and a block_k of at most 128": problem.fp8 and max(tile.block_n, tile.block_k) > 128,
        "4-bit weights need swap_ab, and take neither descriptors nor persistent": (
            packed and (not tile.swap_ab or tile.descriptors or tile.persistent)
        ),
        "4-bit weights take m_splits only on gfx942 and gfx950": packed and tile.m_splits > 1 and not target.cdna,
        "descriptors and persistent are for Hopper": not target.hopper and (tile.descriptors or tile.persistent),
        "registers is for Hopper, gfx942 and gfx950": tile.registers > 0 and not (target.hopper or target.cdna),
        f"descriptors need a block_k of {problem.panel} and a block_m of at most 256": (
            tile.descriptors and (tile.block_k != problem.panel or tile.block_m > 256)
        ),
        "a persistent tile has one tail size": tile.persistent and tile.tail_sizes > 1,
        "registers must be 0, or 96 to 255": tile.registers != 0 and not 96 <= tile.registers <= 255,
        "its sums need too many registers": (
            tile.block_m * tile.block_n > (tile.registers or 256) // 2 * tile.warps * target.warp_size
        ),
        "it needs too much shared memory": _shared_bytes(problem, tile) > target.shared_bytes,
    }
    return next((rule for rule, is_broken in broken.items() if is_broken), None)


def candidates(problem: GemmProblem, pairs: int) -> list[Tile]:
    """The defaults of this load and of those around it, then the close relatives of the first two."""
    seeds = list(dict.fromkeys(choose(problem, math.ceil(pairs * factor)) for factor in (1, 2, 0.5, 4, 0.25, 8)))
    relatives = [
        relative
        for seed in seeds[:2]
        for relative in (
            replace(seed, stages=seed.stages + 1),
            replace(seed, stages=seed.stages - 1),
            replace(seed, block_n=seed.block_n * 2),
            replace(seed, block_n=seed.block_n // 2),
            replace(seed, block_k=seed.block_k * 2),
            replace(seed, block_k=seed.block_k // 2),
            replace(seed, warps=seed.warps * 2),
            replace(seed, warps=seed.warps // 2),
            replace(seed, block_m=seed.block_m * 2),
            replace(seed, block_m=seed.block_m // 2),
            replace(seed, tail_sizes=seed.tail_sizes % 4 + 1),
            replace(seed, block_n=seed.block_n * 2, warps=seed.warps * 2),
            replace(seed, block_n=seed.block_n // 2, warps=seed.warps // 2),
            replace(seed, descriptors=not seed.descriptors),
        )
    ]
    return [tile for tile in dict.fromkeys(seeds + relatives) if refusal(problem, tile) is None]
