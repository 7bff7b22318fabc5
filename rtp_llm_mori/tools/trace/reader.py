"""Streaming the events out of a PyTorch profiler trace."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

_GZIP = b"\x1f\x8b"
_HEAD = 1 << 16


@contextmanager
def opened(path: Path) -> Iterator[tuple[Iterator[Any], int | None]]:
    """The events, and the number of ranks if the trace gives it."""
    with path.open("rb") as file:
        raw: Any = gzip.open(file) if file.peek(2).startswith(_GZIP) else file  # noqa: SIM115
        text = codecs.EncodedFile(raw, "utf-8", "utf-8-sig", "replace")  # kernel names can hold stray bytes
        try:
            unread = [head := text.read(_HEAD)]
            source = SimpleNamespace(read=lambda size: unread.pop() if size and unread else text.read(size))
            ranks = re.search(rb'"world_size"\s*:\s*(\d+)', head)
            events = ijson.items(source, "item" if head.lstrip().startswith(b"[") else "traceEvents.item")
            yield events, int(ranks[1]) if ranks else None
        except (ijson.JSONError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"{path} is cut short, or is not JSON in UTF-8 ({reason}); pass what export_chrome_trace wrote"
            ) from None
