"""The JSON files that later releases must still open: versioned, checked when read, and replaced whole."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
_log = logging.getLogger(__name__)
_MAX_DEPTH = 8  # of a free-form field
_MAX_NUMBER = 1e30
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
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=1) + "\n")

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
    allowed = (get_origin(hint),) if get_origin(hint) in (dict, list) else get_args(hint) or (hint,)
    if value is not None and is_dataclass(allowed[0]):
        return build(allowed[0], value)  # type: ignore[arg-type]
    _require_sane(name, value)
    if type(value) is int and float in allowed:
        return value
    if type(value) not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be of type {' or '.join(it.__name__ for it in allowed)}")
    return value


def _require_sane(name: str, value: Any, depth: int = 0) -> None:
    if isinstance(value, int | float) and not abs(value) < _MAX_NUMBER:
        raise ValueError(
            f"{name} {'holds' if depth else 'is'} {value!r:.30}; numbers must be finite, and under {_MAX_NUMBER:g}"
        )
    if isinstance(value, dict | list):
        if depth == _MAX_DEPTH:
            raise ValueError(f"{name} nests more than {_MAX_DEPTH} deep")
        for part in value.values() if isinstance(value, dict) else value:
            _require_sane(name, part, depth + 1)


def require_replaceable(path: Path) -> None:
    """A rename would also replace a device, or a file that its owner protected."""
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a plain file; name another")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only; make it writable, or name another")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the file's place whole, with its permissions and where possible its owner."""
    require_replaceable(path)
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(6)}.draft{path.suffix}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            for owner in ((-1, target.stat().st_gid), (target.stat().st_uid, -1)):
                with suppress(OSError):
                    os.chown(draft, *owner)
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(f"could not save {path}: {error.strerror or error}") from None
    finally:
        draft.unlink(missing_ok=True)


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
