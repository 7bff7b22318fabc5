"""What one call's launches know of its routing."""

from math import isqrt
from typing import NamedTuple

from torch import Tensor

from rtp_llm_mori.kernels.runtime.launch_plan import Buffer
from rtp_llm_mori.spec.placement import Placement


class Counter(NamedTuple):
    """Where to add up each local expert's pairs, if anywhere."""

    load: Tensor | None = None  # int64
    real_rows: Tensor | None = None  # [1] int32: later rows are padding, and do not count
    experts: int | None = None  # how many `load` has room for


class Routes(NamedTuple):
    ids: Buffer
    weights: Buffer
    live_rows: Buffer | None  # `Rows.count`
    placement: Placement
    flags: Tensor
    bins: int
    pairs: int  # about how many are live and local
    counter: Counter
    buffer: Buffer | None = None  # what `sort.py` writes; without one, see `unsorted.py`
    shortcuts: Buffer | None = None

    @property
    def top_k(self) -> int:
        return self.ids.shape[1]

    @property
    def slots(self) -> int:
        """The most pairs that there can be."""
        return self.ids.shape[0] * self.top_k

    @property
    def experts(self) -> int:
        return len(self.placement.local)

    @property
    def rows(self) -> int:
        """About how many are live."""
        return min(self.ids.shape[0], self.pairs)

    def tiles(self, block_m: int) -> int:
        """How many tiles of this many tokens are likely at most. A few pairs may well be a standard deviation more."""
        most = self.experts + self.pairs // block_m if self.buffer else self.slots
        return min(self.pairs + isqrt(self.pairs) + 1, most, self.slots)
