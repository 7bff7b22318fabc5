"""The default tiles of every architecture but Hopper."""

import math

from rtp_llm_mori.formats import MXFP4
from rtp_llm_mori.kernels.gemm.tile import GemmProblem, Tile, TileTable
from rtp_llm_mori.kernels.runtime.arch import Decode


def portable_tiles(problem: GemmProblem) -> TileTable:
    """For AMD, from the compiled code's registers and LDS. They also fit other NVIDIA cards."""
    if problem.format == MXFP4:
        # Each warp decodes 16 rows or more of its own, so that decoded weights stay in its registers.
        return [
            (8, Tile(16, 64, 256, 4, 2)),
            (24, Tile(32, 128, 128, 4, 2, tail_sizes=2)),
            (96 if problem.target.decode is Decode.NATIVE else math.inf, Tile(64, 256, 128, 4, 2, tail_sizes=2)),
            (math.inf, Tile(128, 256, 64, 8, 2)),
        ]
    # With the tokens on the left, a lane holds sums of few tokens, and so needs few of their FP8 scales.
    return [
        (8, Tile(16, 64, 128, 4, 2, swap_ab=False)),
        (48, Tile(64, 128, 64, 4, 2, tail_sizes=2, swap_ab=False)),
        (math.inf, Tile(128, 128 if problem.fp8 else 256, 64, 8, 2, swap_ab=False)),
    ]
