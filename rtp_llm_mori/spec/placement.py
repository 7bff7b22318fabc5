"""Which rank holds which experts."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Placement:
    """Contiguous runs whose lengths differ by at most one: 10 experts on 4 ranks are 3, 3, 2, 2."""

    expert_num: int
    ep_size: int = 1
    rank: int = 0

    def experts_of(self, rank: int) -> range:
        share, extra = divmod(self.expert_num, self.ep_size)
        first = rank * share + min(rank, extra)
        return range(first, first + share + (rank < extra))

    @cached_property
    def local(self) -> range:
        """This rank's global ids. An id minus `local.start` is its row in the rank's weights."""
        return self.experts_of(self.rank)

    @property
    def most_per_rank(self) -> int:
        return len(self.experts_of(0))
