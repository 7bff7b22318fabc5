"""How the ranks of one factory agree, and how they learn that one of them has failed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rtp_llm_mori.comm.communicator import Communicator
from rtp_llm_mori.comm.timeout import call_with_timeout
from rtp_llm_mori.utils.errors import UNEQUAL_ROUNDS, PeerError, describe

_CPU = torch.device("cpu")
_FRAME = 128  # bytes; a step's message fits, so it costs one collective
_LENGTH = 4
# The store may live in a rank that has stopped, and would then keep a caller for the host's own timeout.
_STORE_S = 1.0


class Alone(Enum):
    ALONE = "alone"


ALONE = Alone.ALONE  # as a group: this rank by itself, even inside a torch.distributed job
Group = dist.ProcessGroup | Alone | None


class Coordinator:
    """The ranks of `group`, of the world if there is none, or else this process alone."""

    def __init__(self, group: Group, timeout_s: float) -> None:
        if group is ALONE:
            group = None
        elif group is None and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group is {group!r}; pass a process group that this rank belongs to, or ALONE")
        self.group, self.timeout_s = group, timeout_s
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.ended: str | None = None  # why no more calls are possible
        self.has_heartbeat = False
        self._communicators: list[Communicator] = []
        self._store: Any = None
        if group is not None and self.size > 1:
            store = group.get_group_store()
            # The nth factory on a group meets the other ranks' nth, and none of an earlier one's keys.
            with self.translate_errors("connecting"):
                generation = call_with_timeout(timeout_s, partial(store.add, f"rtp_llm_mori/factories/{self.rank}", 1))
            self._store = dist.PrefixStore(f"rtp_llm_mori/{generation}", store)
            self._control = self.connect(_CPU)

    def connect(self, device: torch.device, ranks: range | None = None) -> Communicator:
        """A new communicator among `ranks`, all by default. Every rank connects equally often."""
        ranks = ranks or range(self.size)
        store = dist.PrefixStore(f"communicator/{len(self._communicators)}/{ranks.start}", self._store)
        communicator = partial(Communicator, store, ranks.index(self.rank), len(ranks), device, self.timeout_s)
        with self.translate_errors("connecting"):
            self._communicators.append(call_with_timeout(self.timeout_s + _STORE_S, communicator, device))
        return self._communicators[-1]

    def exchange(self, topic: str, value: Any = None, error: Exception | None = None) -> list[Any]:
        """Every rank's JSON `value`. All ranks raise if one brings an `error` or another topic."""
        self.check_open()
        message = [topic, value, error and describe(error)]
        topics, values, errors = zip(*self._gather(topic, message), strict=True)
        if error:
            raise error
        if any(errors):
            raise PeerError("; ".join(f"rank {rank} failed: {text}" for rank, text in enumerate(errors) if text))
        if len(set(topics)) > 1:
            raise PeerError(f"ranks are out of step: {_who_has_what(topics)}; all must make the same calls in order")
        return list(values)

    def agree(self, topic: str, facts: Mapping[str, Any]) -> None:
        """Raise on every rank, naming each difference, unless all have the same facts."""
        everyone = self.exchange(topic, facts)
        values = {name: [repr(theirs.get(name)) for theirs in everyone] for name in facts}
        if differences := [f"{name} ({_who_has_what(each)})" for name, each in values.items() if len(set(each)) > 1]:
            raise ValueError(f"ranks disagree on {', '.join(differences)}; give them all the same")

    @contextmanager
    def all_or_none(self, topic: str) -> Iterator[None]:
        """Run a block on every rank; if it raises on one, it raises on all."""
        try:
            yield
        except Exception as error:
            if self.ended:
                raise
            self.exchange(topic, error=error)
        self.exchange(topic)

    @contextmanager
    def translate_errors(self, doing: str) -> Iterator[None]:
        """Turn a collective's failure into a `PeerError`, after which nothing more can be done."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            lost = f"lost contact while {doing}"
            silence = f"{lost}: a rank died, or was silent for timeout_s ({self.timeout_s:g} s). {UNEQUAL_ROUNDS}"
            earlier = self._publish_abort_reason(silence)
            self.close(f"{lost}: {earlier}" if earlier else silence)
            raise PeerError(self.ended) from error

    def check_open(self) -> None:
        if self.ended:
            raise RuntimeError(f"this FusedMoeFactory cannot be used any more ({self.ended}); build a new one")

    def leave(self, reason: str) -> None:
        """Close while the others may not expect it, and leave them the reason."""
        if not self.ended:
            self._publish_abort_reason(reason)
            self.close(reason)

    def close(self, reason: str) -> None:
        """Drop every communicator, so that no peer waits for this rank."""
        self.ended = self.ended or reason
        for communicator in self._communicators:
            communicator.close()

    def _publish_abort_reason(self, reason: str) -> str | None:
        """Returns another rank's, if that came first: the first to leave knows the cause, and the others follow."""
        mine = first = f"rank {self.rank} left: {reason}"
        if self._store is not None:
            with suppress(RuntimeError):  # the store may have gone with its rank
                first = call_with_timeout(_STORE_S, partial(self._store.compare_set, "abort_reason", "", mine)).decode()
        return None if first == mine else first

    def _gather(self, topic: str, message: Any) -> list[Any]:
        if self.size == 1:
            return [message]
        text = json.dumps(message).encode()
        framed = len(text).to_bytes(_LENGTH, "little") + text
        with self.translate_errors(f"agreeing on {topic}"):
            frames = self._gather_bytes(framed, _FRAME)
            longest = _LENGTH + max(int.from_bytes(frame[:_LENGTH], "little") for frame in frames)
            if longest > _FRAME:
                frames = self._gather_bytes(framed, longest)
        return [json.loads(frame[_LENGTH:]) for frame in frames]

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        part = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        return [row.tobytes() for row in self._control.all_gather(part).view(self.size, size).numpy()]


def _who_has_what(values: Sequence[str]) -> str:
    holders: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(str(rank))
    return ", ".join(f"{value} on rank {'/'.join(ranks)}" for value, ranks in holders.items())
