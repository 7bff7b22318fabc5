"""A timeout for calls that wait on other ranks. MoRI's own waits know nothing of `timeout_s`."""

from collections.abc import Callable
from typing import TypeVar

import torch

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.timeout import Overdue, call_with_timeout
from rtp_llm_mori.utils.errors import PeerError, describe

T = TypeVar("T")


def call_mori(doing: str, work: Callable[[], T], device: torch.device, coordinator: Coordinator) -> T:
    """Run `work` for at most `timeout_s`. Any failure ends the factory."""
    try:
        return call_with_timeout(coordinator.timeout_s, work, device)
    except Overdue:
        coordinator.leave(late := f"{doing} did not finish in timeout_s ({coordinator.timeout_s:g} s)")
        raise PeerError(
            f"{late}: a rank has died or stopped, or is not building a MoRI layer; "
            "every process of the job must, whichever group it is in"
        ) from None
    except BaseException as error:
        coordinator.leave(describe(error))  # the other ranks are inside MoRI, where no exchange reaches them
        raise
