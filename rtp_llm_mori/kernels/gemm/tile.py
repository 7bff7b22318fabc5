"""A GEMM's tile, and what it is chosen by."""

from dataclasses import dataclass
from typing import NamedTuple

from rtp_llm_mori.formats import Format
from rtp_llm_mori.formats.fp8 import Fp8
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.constants import Constants


@dataclass(frozen=True)
class Tile(Constants):
    block_m: int  # tokens
    block_n: int  # weight rows
    block_k: int  # inputs in a step
    warps: int
    stages: int  # steps whose loads are in flight
    tail_sizes: int = (
        1  # with 2, an expert's last tile may be half as wide; with 3 a quarter, 4 three quarters, 5 an eighth
    )
    m_splits: int = 1  # the tokens are multiplied in this many parts, which shrinks FP8's temporary sums
    swap_ab: bool = True  # the weights are the left operand, of which wgmma takes 64 rows
    descriptors: bool = False  # load through tensor descriptors
    persistent: bool = False  # one program an SM, which loads its next tile while it stores the last
    registers: int = 0  # a cap, so that more programs fit an SM


class GemmProblem(NamedTuple):
    """One matrix on one card."""

    target: Target
    num_sms: int
    format: Format
    experts: int
    n: int  # repacked weight rows
    k: int  # padded inputs
    panel: int
    first: bool  # the gate/up matrix, whose rows are gathered

    @property
    def fp8(self) -> bool:
        return isinstance(self.format, Fp8)


TileTable = list[tuple[float, Tile]]  # tiles from the narrowest up, each with the most pairs an expert that it suits
