"""The default tiles of every architecture but Hopper."""

import math
from dataclasses import replace
from typing import Any

from rtp_llm_mori.formats import MXFP4
from rtp_llm_mori.formats.int4 import Int4
from rtp_llm_mori.kernels.gemm.tile import GemmProblem, Tile, TileTable


def portable_tiles(problem: GemmProblem) -> TileTable:
    """For AMD, from the compiled code (see `docs/amd-kernels.md`). They also fit other NVIDIA cards."""
    cdna = problem.target.cdna
    # gfx950 loads straight into LDS, and needs a third stage for any load to stay in flight across a step.
    roomy = cdna and problem.target.shared_bytes >= 160 * 1024
    stages = 3 if roomy else 2
    # Two such programs fit a CU, so that one multiplies while the other decodes, rescales or waits.
    paired: dict[str, Any] = {"registers": 255, "m_splits": 1 if roomy else 2} if cdna else {}
    if problem.format.packed:
        # Each warp decodes 16 rows or more of its own, so that decoded weights stay in its registers.
        # With eight warps only `dot_scaled` keeps them there, and only it leaves registers for a third stage.
        is_lean = roomy and problem.format == MXFP4
        tail_sizes = 1 if cdna and not roomy and isinstance(problem.format, Int4) else 2  # a second would spill
        return [
            (8, Tile(16, 64, 256, 4, stages)),
            (24, Tile(32, 128, 128, 4, stages, tail_sizes=2)),
            (96 if is_lean else math.inf, replace(Tile(64, 256, 128, 4, 3 if is_lean else 2, tail_sizes), **paired)),
            (math.inf, Tile(128, 256, 128, 8, stages, registers=255)),
        ]
    # With the tokens on the left, a lane holds sums of few tokens, and so needs few of their FP8 scales.
    wide = Tile(128, 256, 64, 8, stages, swap_ab=False)
    if problem.fp8:
        wide = replace(Tile(128, 128, 128, 4 if cdna else 8, 2, swap_ab=False), **paired)
    return [
        (8, Tile(16, 64, 128, 4, 2, swap_ab=False)),
        (48, Tile(64, 128, 64, 4, 2, tail_sizes=2, swap_ab=False)),
        (math.inf, wide),
    ]
