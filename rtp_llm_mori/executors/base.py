"""What every executor provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from rtp_llm_mori.formats import BF16, FP8_BLOCK, FP8_CHANNEL, FP16, FP32, MXFP4, Format, Quantization
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tunable import Tunable
from rtp_llm_mori.weights import ExpertWeights


class Executor(nn.Module, Tunable, ABC):
    """Runs one layer's local experts. It repacks the weights once and keeps them as buffers."""

    name: ClassVar[str]  # as `MoeConfig.executor` spells it
    # It is not even asked about the others. A new format is never added here, so no executor claims it unawares.
    formats: ClassVar[tuple[Format, ...]] = (BF16, FP16, FP32, MXFP4, FP8_BLOCK, FP8_CHANNEL)
    activations: ClassVar[tuple[str, ...]] = ("silu", "gelu", "gelu_tanh", "relu", "gpt_oss")  # likewise
    capturable: ClassVar[bool] = True  # whether `run` can be captured in a graph
    writes_float32: ClassVar[bool] = False  # whether `run` also takes a float32 `out` for float16 tokens

    def __init__(self, case: LayerSpec, weights: ExpertWeights, error_flags: ErrorFlags) -> None:
        nn.Module.__init__(self)
        Tunable.__init__(self)
        self.case = case
        self.error_flags = error_flags

    @classmethod
    @abstractmethod
    def declines(cls, case: LayerSpec) -> str | None:
        """Why this executor cannot run the case, as a sentence, or None if it can."""

    @classmethod
    def input_quantization(cls, case: LayerSpec) -> Quantization | None:
        """How it quantises its input, if it does. `run` then also takes rows that arrive so."""
        return None

    @classmethod
    def scratch_bytes(cls, case: LayerSpec) -> int:
        """The most device memory that `run` takes for itself, at `case.max_rows` rows."""
        return 0

    @abstractmethod
    def run(self, rows: Rows, out: Tensor, expected_pairs: int) -> None:
        """Write each live row's weighted sum over this rank's experts to `out`, contiguous [R, H].

        R is at least 1, and so is the number of local experts. A live row with no local expert gets
        zeros; rows past the count may hold anything. `expected_pairs` estimates the live
        (row, local expert) pairs; it may steer speed and never the result beyond rounding.

        An id past the last expert reports `ErrorFlag.BAD_ID` and makes its row NaN. A count above R
        reports `ErrorFlag.OVERFLOW` and makes every row NaN.
        """

    def expert_tensors(self) -> list[Tensor] | None:
        """Views of all that it keeps for each expert, each [local experts, ...], alike on all ranks.

        Overwriting row i of each with another expert's must make slot i that expert, in captured graphs too.
        None if experts cannot move.
        """
        return None

    def count_into(self, counts: Tensor, real_rows: Tensor) -> bool:
        """Whether `run` will from now on add to `counts`, int64, the pairs of its first len(counts) experts.

        Only rows below `real_rows`, [1] int32, count. It is asked before the first run; one that would need a
        launch for it says no.
        """
        return False

    def warmup(self) -> None:
        """Compile whatever any later call could need, up to `case.max_rows` rows, pinned settings included."""
