"""What every executor provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from rtp_llm_mori.case import Case
from rtp_llm_mori.faults import Faults
from rtp_llm_mori.formats import Format, Quantization
from rtp_llm_mori.rows import Rows
from rtp_llm_mori.tunable import Tunable
from rtp_llm_mori.weights import ExpertWeights


class Executor(nn.Module, Tunable, ABC):
    """Runs one layer's local experts. It repacks the weights once and keeps them as buffers."""

    name: ClassVar[str]  # as `MoeConfig.executor` spells it
    formats: ClassVar[tuple[Format, ...]] = tuple(Format)  # it is not even asked about the others
    capturable: ClassVar[bool] = True  # whether `run` can be captured in a graph

    def __init__(self, case: Case, weights: ExpertWeights, faults: Faults) -> None:
        nn.Module.__init__(self)
        Tunable.__init__(self)
        self.case = case
        self.faults = faults

    @classmethod
    @abstractmethod
    def declines(cls, case: Case) -> str | None:
        """Why this executor cannot run the case, as a sentence, or None if it can."""

    @classmethod
    def input_quantization(cls, case: Case) -> Quantization | None:
        """How it quantises its input, if it does. `run` then also takes rows that arrive so."""
        return None

    @classmethod
    def scratch_bytes(cls, case: Case) -> int:
        """The most device memory that `run` takes for itself, at `case.max_rows` rows."""
        return 0

    @abstractmethod
    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        """Write each live row's weighted sum over this rank's experts to `out`, contiguous [R, H].

        R is at least 1, and so is the number of local experts. A live row with no local expert gets
        zeros; rows past the count may be left as they are. `expected_pairs` estimates the live
        (row, local expert) pairs; it may steer speed and never the result beyond rounding.

        An id past the last expert reports `Fault.BAD_ID` and makes its row NaN. A count above R
        reports `Fault.OVERFLOW` and makes every row NaN.
        """

    def warmup(self) -> None:
        """Compile whatever any later call could need, up to `case.max_rows` rows, pinned settings included."""
