"""Deadlines for calls that wait on other ranks. MoRI's own waits know nothing of `timeout_s`."""

import logging
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

import torch

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.timeout import Overdue, call_with_timeout
from rtp_llm_mori.utils.errors import PeerError, describe

_log = logging.getLogger(__name__)
T = TypeVar("T")


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def in_time(doing: str, work: Callable[[], T], device: torch.device, coordinator: Coordinator) -> T:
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


class ExitGuard:
    """Made in advance, because Python 3.12 starts no thread once it is exiting."""

    def __init__(self) -> None:
        self._messages: SimpleQueue[float] = SimpleQueue()
        threading.Thread(target=self._watch, name="rtp_llm_mori exit guard", daemon=True).start()

    def wait_for(self, device: torch.device, timeout_s: float) -> None:
        """Return once the device is idle, or else end the process."""
        self._messages.put(timeout_s)
        try:
            synchronize(device)
        finally:
            self._messages.put(0)

    def _watch(self) -> None:
        try:
            self._messages.get(timeout=self._messages.get())
        except Empty:
            _log.critical("a MoRI kernel still waits for a lost rank, so this process ends without cleaning up")
            os._exit(1)
