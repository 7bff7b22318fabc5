"""A stored file's entries while a command adds to them."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from rtp_llm_mori.utils.json_file import StoredFormat, require_replaceable

T = TypeVar("T")

_FEW = 32  # entries, which cost nothing to save
_PAUSE = 20  # times as long as the last save took


class Store(Generic[T]):
    """The caller holds the file's lock, and calls `save` at the end.

    Saving a whole file after every entry would cost the square of their number. So saves take a fixed share
    of the time at most, and a kill loses only entries that took a moment.
    """

    def __init__(self, kind: StoredFormat[T], path: Path, identity: Callable[[T], str]) -> None:
        require_replaceable(path)
        self.path, self._kind, self._identity = path, kind, identity
        self.entries = {identity(entry): entry for entry in (kind.read(path) if path.exists() else ())}
        self._is_saved, self._next_save = True, 0.0

    def add(self, entries: Iterable[T]) -> None:
        for entry in entries:
            self.entries[self._identity(entry)], self._is_saved = entry, False
        if len(self.entries) <= _FEW or time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        if not self._is_saved:
            began = time.monotonic()
            self._kind.write(self.path, self.entries.values())
            self._is_saved, self._next_save = True, began + (1 + _PAUSE) * (time.monotonic() - began)
