"""A time limit for native calls that have none of their own, or one far above `timeout_s`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

T = TypeVar("T")


class Overdue(RuntimeError):
    """The call is still waiting, on a thread that has been left behind."""


def device_guard(device: torch.device | None) -> torch.cuda.device:
    """Makes a GPU the current one. For any other device it does nothing."""
    return torch.cuda.device(device if device and device.type == "cuda" else -1)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def call_with_timeout(seconds: float, work: Callable[[], T], device: torch.device | None = None) -> T:
    """What `work` returns or raises, on a daemon thread."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            with device_guard(device):
                outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="rtp_llm_mori timeout", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise Overdue(f"no answer in {seconds:g} s")
    return outcome.result()
