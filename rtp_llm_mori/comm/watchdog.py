"""Ends the process when the device never finishes its work."""

import logging
import os
import threading
import time

import torch

from rtp_llm_mori.comm.timeout import synchronize
from rtp_llm_mori.utils.errors import UNEQUAL_ROUNDS

_log = logging.getLogger(__name__)


class Watchdog:
    """A kernel that waits for a lost rank spins for ever, and no exception can interrupt it.

    The device writes the number of each step that it finishes to pinned memory. The thread reads only
    that, because a driver call from it would invalidate a graph capture in another thread.
    """

    @torch.inference_mode(False)  # or a call outside that mode could not write these tensors
    def __init__(self, device: torch.device, rank: int, timeout_s: float) -> None:
        self._device, self._rank, self._timeout_s = device, rank, timeout_s
        self._on_device = torch.zeros(1, dtype=torch.int64, device=device)
        self._finished = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._started = 0
        self._layer: int | None = None
        self._last_progress = time.monotonic()
        self._exiting = False
        self._stopping, self._wake = False, threading.Event()
        threading.Thread(target=self._watch, name="rtp_llm_mori watchdog", daemon=True).start()

    def begin_step(self) -> None:
        self.reach(None)
        self._started += 1

    def reach(self, layer: int | None) -> None:
        self._layer, self._last_progress = layer, time.monotonic()

    def end_step(self) -> None:
        self._finished.copy_(self._on_device.fill_(self._started), non_blocking=True)

    def wait_at_exit(self, timeout_s: float) -> None:
        """Return once the device is idle, or else end the process."""
        self._timeout_s, self._exiting = timeout_s, True
        self.begin_step()
        self.stop()
        try:
            synchronize(self._device)
        finally:
            self._finished.fill_(self._started)

    def stop(self) -> None:
        """It first sees the steps already begun to their end: a host may catch an error and wait for the device."""
        self._stopping = True
        self._wake.set()

    def _watch(self) -> None:
        finished, seen = self._finished.numpy(), 0
        while not self._stopping or seen < self._started:
            if self._wake.wait(min(1.0, self._timeout_s / 10)):
                self._wake.clear()
            if finished[0] != seen:
                seen, self._last_progress = int(finished[0]), time.monotonic()
            if seen < self._started and time.monotonic() - self._last_progress > self._timeout_s:
                _log.critical(f"rank {self._rank}: {self._stall(seen + 1)} Ending this process.")
                os._exit(1)

    def _stall(self, step: int) -> str:
        if self._exiting:
            return "a kernel still waits for a lost rank, so nothing can be cleaned up."
        return (
            f"step {step} has stalled for timeout_s ({self._timeout_s:g} s), with layer {self._layer} the last one "
            f"launched. Another rank has died or stopped, and a round is still waiting for it. {UNEQUAL_ROUNDS}. "
            "If a rank is compiling instead, call factory.warmup() before the first step."
        )
