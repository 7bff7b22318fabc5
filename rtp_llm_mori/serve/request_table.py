"""Rank 0's record of open requests, shared by the HTTP thread and the engine's."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rtp_llm_mori.serve.messages import Request, StepInput, StepOutput

_log = logging.getLogger(__name__)


class QueueFull(Exception):
    """Too many requests are open."""


class ShuttingDown(Exception):
    """The server is draining, or has failed."""


class _Entry(NamedTuple):
    rank: int
    prompt_tokens: int
    on_output: Callable[[StepOutput], object]


class RequestTable:
    """Gives each request to the least busy rank, and hands back what the ranks report."""

    def __init__(self, ranks: int, max_requests: int) -> None:
        self.closed: str | None = None  # why no more requests are taken
        self.open_requests = [0] * ranks
        self.prompt_tokens = [0] * ranks
        self.generated_tokens = [0] * ranks
        self.max_requests = max_requests
        self._open_prompt_tokens = [0] * ranks
        self._entries: dict[str, _Entry] = {}
        self._new_requests: list[tuple[int, Request]] = []
        self._cancelled: list[tuple[int, str]] = []
        self._lock = threading.Condition()

    def check_capacity(self, count: int = 1) -> None:
        if self.closed:
            raise ShuttingDown(self.closed)
        if len(self._entries) + count > self.max_requests:
            raise QueueFull(f"the queue is full, with {len(self._entries)} requests open; try again shortly")

    def submit(self, requests: Sequence[Request], on_output: Callable[[StepOutput], object]) -> None:
        """All or none. `on_output` is called with each output, from the engine's thread."""
        with self._lock:
            self.check_capacity(len(requests))
            for request in requests:
                loads = list(zip(self.open_requests, self._open_prompt_tokens, strict=True))
                rank = loads.index(min(loads))
                self._entries[request.id] = _Entry(rank, len(request.prompt), on_output)
                self.open_requests[rank] += 1
                self._open_prompt_tokens[rank] += len(request.prompt)
                self.prompt_tokens[rank] += len(request.prompt)
                self._new_requests.append((rank, request))
            self._lock.notify()

    def cancel(self, request_id: str) -> None:
        """Does nothing to a request that has ended."""
        with self._lock:
            if request_id in self._entries:
                self._cancelled.append((self._release(request_id).rank, request_id))
                self._lock.notify()

    def next_step_input(self, timeout_s: float) -> StepInput:
        """Waits only while no rank has work."""
        with self._lock:
            self._lock.wait_for(lambda: self._entries or self._cancelled or self.closed, timeout_s)
            step = StepInput(self._new_requests, self._cancelled, stop=bool(self.closed) and not self._entries)
            self._new_requests, self._cancelled = [], []
        return step

    def record(self, outputs: Iterable[StepOutput]) -> None:
        with self._lock:
            for output in outputs:
                if output.id in self._entries:
                    entry = self._release(output.id) if output.is_last else self._entries[output.id]
                    self.generated_tokens[entry.rank] += output.token is not None
                    entry.on_output(output)

    def drain(self) -> None:
        """Take no more requests. The ranks stop once the open ones have ended."""
        with self._lock:
            if not self.closed:
                self.closed = "the server is shutting down"
                _log.info(f"shutting down; open requests to finish: {len(self._entries)}")
            self._lock.notify()

    def fail(self, reason: str) -> None:
        with self._lock:
            self.closed = reason
            self.record([StepOutput(request_id, error=reason) for request_id in self._entries])

    def _release(self, request_id: str) -> _Entry:
        entry = self._entries.pop(request_id)
        self.open_requests[entry.rank] -= 1
        self._open_prompt_tokens[entry.rank] -= entry.prompt_tokens
        return entry
