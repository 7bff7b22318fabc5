"""A measured time, and when one is really shorter than another."""

from collections.abc import Sequence
from typing import NamedTuple

_LEAST_GAIN = 0.03  # however steady the repeats were: a smaller gain may be a loss on the next batch


class Timing(NamedTuple):
    us: float  # the median over the repeats, of the slowest rank
    noise_us: float  # half their interquartile range
    stages_us: Sequence[Sequence[float]] = ()  # medians, by rank and stage

    def beats(self, other: "Timing") -> bool:
        return other.us - self.us > max(self.noise_us + other.noise_us, _LEAST_GAIN * other.us)
