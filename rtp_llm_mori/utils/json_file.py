"""The JSON files that later releases must still open: versioned, checked when read, and replaced whole."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
_log = logging.getLogger(__name__)
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True)
class StoredFormat(Generic[T]):
    """A list of dataclasses. A release that only adds fields with defaults keeps the version."""

    name: str
    version: int
    entry: type[T]
    migrations: Sequence[Callable[[Any], Any]] = ()  # of an entry: from version 1 to 2, from 2 to 3, and so on

    def read(self, path: Path) -> list[T]:
        try:
            return self._entries(json.loads(path.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable {self.name}: {error}; restore it, or make a new one") from None

    def write(self, path: Path, entries: Iterable[Any]) -> None:
        """The caller holds `locked(path)`."""
        content = {"kind": self.name, "version": self.version, "entries": [asdict(entry) for entry in entries]}
        path = path.resolve()
        draft = path.with_name(f".{path.name}.draft")
        with draft.open("w") as file:
            print(json.dumps(content, indent=1), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)

    def _entries(self, content: Any) -> list[T]:
        if not isinstance(content, dict) or str(content.get("kind")).lower() != self.name:
            raise ValueError(f'it does not say "kind": "{self.name}"')
        if type(version := content.get("version")) is not int or not 1 <= version <= self.version:
            raise ValueError(f"its version is {version!r}, and this release reads up to version {self.version}")
        if not isinstance(content.get("entries"), list):
            raise ValueError('it has no list of "entries"')
        entries = []
        for number, entry in enumerate(content["entries"], 1):
            try:
                for migrate in self.migrations[version - 1 :]:
                    entry = migrate(entry)
                entries.append(build(self.entry, entry))
            except ValueError as error:
                raise ValueError(f"in entry {number}, {error}") from None
        return entries


def build(kind: type[T], values: Any) -> T:
    """A dataclass from a JSON object, with every name and type checked."""
    if not isinstance(values, Mapping):
        raise ValueError(f"{kind.__name__} is {values!r}; it must be a JSON object")
    types = _hints(kind)
    if unknown := [name for name in values if name not in types]:
        raise ValueError(f"{kind.__name__} has no field {unknown[0]!r}; it has {', '.join(types)}")
    declared = fields(kind)  # type: ignore[arg-type]
    if missing := [it.name for it in declared if it.name not in values and it.default is it.default_factory is MISSING]:
        raise ValueError(f"{kind.__name__} lacks {', '.join(missing)}")
    return kind(**{name: _checked(name, value, types[name]) for name, value in values.items()})


def _checked(name: str, value: Any, hint: Any) -> Any:
    allowed = (dict,) if get_origin(hint) is dict else get_args(hint) or (hint,)
    if value is not None and is_dataclass(allowed[0]):
        return build(allowed[0], value)  # type: ignore[arg-type]
    if type(value) is int and float in allowed:
        return value
    if type(value) not in allowed or (type(value) is float and not math.isfinite(value)):
        raise ValueError(f"{name} is {value!r}; it must be of type {' or '.join(it.__name__ for it in allowed)}")
    return value


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the other writers. The system holds the lock, so it ends with its process, however that ends."""
    from filelock import FileLock, Timeout

    path = path.resolve()
    marker = path.with_name(f".{path.name}.lock")
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.open("a").close()  # filelock would take a file that cannot be made for one that is held
    lock = FileLock(marker)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _log.info(f"waiting for the other process that writes {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
