"""Streaming the events out of a trace from PyTorch's profiler or from rocprofv3."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import ijson

KERNEL, LAUNCH, OPERATOR = "kernel", "launch", "operator"
MAX_DEPTH, MAX_EVENT_BYTES = 64, 16 << 20

_ROLES = (
    dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"), KERNEL)
    | dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), LAUNCH)
    | dict.fromkeys(("cpu_op", "operator", "user_annotation", "python_function"), OPERATOR)
)
_ROCPROF = "rocprofiler-sdk-tool"
_GZIP = b"\x1f\x8b"
_CHUNK = 1 << 16
_MAX_US = 1e19  # past any clock, and sums of it stay finite
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_NOT_BRACKETS = bytes(set(range(256)) - set(_STEPS))


class Event(NamedTuple):
    role: str
    name: str
    lane: str  # a kernel's stream, or the others' thread
    start: float  # microseconds
    length: float
    launch: str | None = None  # what a kernel and its launch share


@contextmanager
def opened(path: Path) -> Iterator[tuple[Iterator[Event], int | None]]:
    """The events, and the number of ranks if the trace gives it."""
    with path.expanduser().open("rb") as file:
        raw: Any = gzip.open(file) if file.peek(2).startswith(_GZIP) else file  # noqa: SIM115
        text = codecs.EncodedFile(raw, "utf-8", "utf-8-sig", "replace")  # kernel names can hold stray bytes
        try:
            head = text.read(_CHUNK)
            chunks = chain([head], iter(lambda: text.read(_CHUNK), b""))
            ranks = re.search(rb'"world_size"\s*:\s*(\d{1,6})\b', head)
            if re.match(rb'\s*{\s*"%s"' % _ROCPROF.encode(), head):
                yield _rocprof_events(_bounded(chunks, path, 5)), None
            else:
                prefix = "item" if head.lstrip().startswith(b"[") else "traceEvents.item"
                yield _pytorch_events(_bounded(chunks, path, 2), prefix), int(ranks[1]) if ranks else None
        except (ijson.JSONError, EOFError, gzip.BadGzipFile, zlib.error, UnicodeError, ArithmeticError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"{path} is cut short, or is not JSON in UTF-8 ({reason}); "
                "pass what export_chrome_trace or `rocprofv3 --output-format json` wrote"
            ) from None


def _pytorch_events(chunks: Iterable[bytes], prefix: str) -> Iterator[Event]:
    for position, (_, event) in enumerate(_items(chunks, [prefix]), 1):
        with _understood(position, event, "ts and dur"):
            role = _ROLES.get(str(event.get("cat")).strip().lower())
            if role == OPERATOR and ".py(" in str(event.get("name")):  # a frame, which its file's name would place
                continue
            if role and str(event.get("ph")).strip().upper() == "X":
                launch = (event.get("args") or {}).get("correlation")
                lane, span = f"{event.get('pid')} {event.get('tid')}", _span(event["ts"], event["dur"])
                yield Event(role, str(event.get("name")), lane, *span, None if launch is None else str(launch))


def _rocprof_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    """It names no operators, and lists the kernels' symbols before their runs."""
    symbols, runs, copies = prefixes = [
        f"{_ROCPROF}.item.{table}.item"
        for table in ("kernel_symbols", "buffer_records.kernel_dispatch", "buffer_records.memory_copy")
    ]
    names: dict[Any, str] = {}
    for position, (prefix, record) in enumerate(_items(chunks, prefixes), 1):
        with _understood(position, record, "kernel_id, start_timestamp and end_timestamp"):
            if prefix == symbols:
                names[record["kernel_id"]] = str(record.get("formatted_kernel_name") or record.get("kernel_name"))
                continue
            start, end = record["start_timestamp"], record["end_timestamp"]  # nanoseconds
            span = _span(start / 1000, (end - start) / 1000)
            if prefix == runs:
                info = record["dispatch_info"]
                lane = f"{info.get('agent_id')} {info.get('queue_id')}"
                yield Event(KERNEL, names.get(info["kernel_id"], f"kernel {info['kernel_id']}"), lane, *span)
            else:
                yield Event(KERNEL, "Memcpy", f"{copies} {record.get('dst_agent_id')}", *span)


def _items(chunks: Iterable[bytes], prefixes: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The values at these paths, in one pass, so that a pipe will do."""
    found = {prefix: ijson.sendable_list() for prefix in prefixes}
    parsers = [ijson.items_coro(values, prefix) for prefix, values in found.items()]
    for chunk in chunks:
        for parser in parsers:
            parser.send(chunk)
        for prefix, values in found.items():
            yield from ((prefix, value) for value in values)
            values.clear()
    for parser in parsers:
        parser.close()


def _bounded(chunks: Iterable[bytes], path: Path, list_depth: int) -> Iterator[bytes]:
    """The parser's memory grows with an event's size, and with the square of its depth."""
    depth, in_string, escape, event_bytes = 0, False, b"", 0
    for chunk in filter(None, chunks):
        plain = re.sub(rb"(?s)\\.", b"", escape + chunk)
        escape, pieces = b"\\" if plain.endswith(b"\\") else b"", plain.split(b'"')
        brackets = b"".join(pieces[in_string::2]).translate(None, _NOT_BRACKETS)
        depths = list(accumulate(map(_STEPS.__getitem__, brackets), initial=depth))
        depth, in_string = depths[-1], in_string ^ (len(pieces) % 2 == 0)
        event_bytes = 0 if brackets and min(depths) <= list_depth else event_bytes + len(chunk)
        if max(depths) > MAX_DEPTH:
            raise ValueError(f"{path} nests more than {MAX_DEPTH} deep, which no profiler does; pass a trace")
        if event_bytes > MAX_EVENT_BYTES:
            raise ValueError(f"{path} has an event of over {MAX_EVENT_BYTES >> 20} MiB; pass a trace")
        yield chunk


@contextmanager
def _understood(position: int, event: Any, numbers: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"event {position} is not an object with numbers for {numbers}: {event!a:.200}") from None


def _span(start: Any, length: Any) -> tuple[float, float]:
    start, length = float(start), float(length)
    if not (abs(start) < _MAX_US and 0 <= length < _MAX_US):  # so NaN too
        raise ValueError
    return start, length
