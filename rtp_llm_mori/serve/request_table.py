"""Rank 0's record of open requests, shared by the front's thread and the engine's."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rtp_llm_mori.serve.messages import Event, Mail, Order


class Full(Exception):
    """Too many requests are open."""


class Closed(Exception):
    """The server is draining, or has failed."""


class _Ticket(NamedTuple):
    rank: int
    prompt_tokens: int
    deliver: Callable[[Event], object]


class Desk:
    """Gives each request to the least busy rank, and hands back what the ranks report."""

    def __init__(self, ranks: int, expert_num: int, max_requests: int) -> None:
        self.closed: str | None = None  # why no more requests are taken
        self.open_requests = [0] * ranks
        self.prompt_tokens = [0] * ranks
        self.generated_tokens = [0] * ranks
        self.expert_tokens = [0] * expert_num
        self._max_requests = max_requests
        self._open_prompt_tokens = [0] * ranks
        self._tickets: dict[str, _Ticket] = {}
        self._orders: list[tuple[int, Order]] = []
        self._cancelled: list[tuple[int, str]] = []
        self._lock = threading.Condition()

    def check_room(self) -> None:
        if self.closed:
            raise Closed(self.closed)
        if len(self._tickets) >= self._max_requests:
            raise Full(f"the queue is full, with {self._max_requests} requests open; try again shortly")

    def submit(self, order: Order, deliver: Callable[[Event], object]) -> None:
        """`deliver` is called with each event, from the engine's thread."""
        with self._lock:
            self.check_room()
            loads = list(zip(self.open_requests, self._open_prompt_tokens, strict=True))
            rank = loads.index(min(loads))
            self._tickets[order.id] = _Ticket(rank, len(order.prompt), deliver)
            self.open_requests[rank] += 1
            self._open_prompt_tokens[rank] += len(order.prompt)
            self.prompt_tokens[rank] += len(order.prompt)
            self._orders.append((rank, order))
            self._lock.notify()

    def cancel(self, request_id: str) -> None:
        """Does nothing to a request that has ended."""
        with self._lock:
            if request_id in self._tickets:
                self._cancelled.append((self._release(request_id).rank, request_id))
                self._lock.notify()

    def take_mail(self, patience_s: float) -> Mail:
        """Waits only while no rank has work."""
        with self._lock:
            self._lock.wait_for(lambda: self._tickets or self._cancelled or self.closed, patience_s)
            mail = Mail(self._orders, self._cancelled, stop=bool(self.closed) and not self._tickets)
            self._orders, self._cancelled = [], []
        return mail

    def record(self, events: Iterable[Event], expert_tokens: list[int]) -> None:
        with self._lock:
            for expert, count in enumerate(expert_tokens):
                self.expert_tokens[expert] += count
            for event in events:
                if event.id in self._tickets:
                    ticket = self._release(event.id) if event.is_last else self._tickets[event.id]
                    self.generated_tokens[ticket.rank] += event.token is not None
                    ticket.deliver(event)

    def drain(self) -> None:
        """Take no more requests. The ranks stop once the open ones have ended."""
        with self._lock:
            self.closed = self.closed or "the server is shutting down"
            self._lock.notify()

    def fail(self, reason: str) -> None:
        with self._lock:
            self.closed = reason
            self.record([Event(request_id, error=reason) for request_id in self._tickets], [])

    def _release(self, request_id: str) -> _Ticket:
        ticket = self._tickets.pop(request_id)
        self.open_requests[ticket.rank] -= 1
        self._open_prompt_tokens[ticket.rank] -= ticket.prompt_tokens
        return ticket
