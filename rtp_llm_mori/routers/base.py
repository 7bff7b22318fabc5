"""What every router provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.roll_call import RollCall
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tunable import Tunable


@dataclass
class Handle:
    """One round in flight. Its tensors may be the router's buffers, so they are dead once combined."""

    rows: Rows  # what arrived
    results: Tensor  # [R, H] in `case.sum_dtype` or `case.dtype`, for the executor to fill
    out: Tensor  # [T, H], for `combine` to fill


class Router(Tunable, ABC):
    """Carries tokens to the ranks that own their experts, and the results back. One serves all layers."""

    name: ClassVar[str]  # as `MoeConfig.router` spells it
    # A boolean option. While that is on only its routers are chosen, and while it is off they must be named.
    asked_for_by: ClassVar[str | None] = None
    can_stall = False  # whether a lost rank leaves it waiting where no exception can reach
    # Whether it sends `TaggedRows.tag` with the rows and checks it on arrival. If not, each round has a roll call.
    checks_tags: ClassVar[bool] = False

    def __init__(
        self, case: LayerSpec, coordinator: Coordinator, error_flags: ErrorFlags, wire: Quantization | None
    ) -> None:
        """Collective: all ranks build their routers together."""
        super().__init__()
        self.case, self.coordinator, self.error_flags = case, coordinator, error_flags
        self.roll_call = None if self.checks_tags or coordinator.size == 1 else RollCall(case, coordinator, error_flags)
        if self.roll_call and self.roll_call.on_gpu:
            self.can_stall = True

    @property
    def maps_ids(self) -> bool:
        """Whether `dispatch` applies the tag's `id_map`, which saves the layer a launch."""
        return False

    @classmethod
    @abstractmethod
    def declines(cls, case: LayerSpec) -> str | None:
        """Why this router cannot serve the case, as a sentence, or None if it can."""

    @classmethod
    def buffer_bytes(cls, case: LayerSpec) -> int:
        """About the most device memory that it takes, in a round of `case.max_rows` rows."""
        return 0

    @abstractmethod
    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> Handle:
        """Send this rank's T tokens. Every rank has the same `size`, and T is between 0 and that."""

    @abstractmethod
    def combine(self, handle: Handle) -> None:
        """Write to `handle.out` the sum of all ranks' results for each token that was sent."""

    def close(self) -> None:
        """Free the buffers. The device is idle and every rank has finished its last round."""
