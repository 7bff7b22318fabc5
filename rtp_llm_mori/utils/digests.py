"""Short digests of a checkpoint's parts, which do not depend on where it is kept or how it is sharded."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_BUDGET = 2**30  # bytes read in all, or a page from three places in each tensor if that is more
_PAGE = 4096
_READERS = 16  # a network file system is slow for each read, not for many at once
_OF_THE_COPY = ("_name_or_path", "transformers_version")  # keys that say nothing about the model


class _Span(NamedTuple):
    name: str
    kind: str  # a tensor's dtype and shape
    path: Path
    start: int
    size: int


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of_tensor(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return f"{tensor.dtype} {list(tensor.shape)} {digest_of(data)}"


def digests_of_files(paths: Iterable[Path]) -> dict[str, str]:
    """One for each key of a JSON file, each tensor of a safetensors file, and each other file.

    Weights within the budget are read whole. Of larger ones, each tensor's start, middle and end are.
    """
    digests: dict[str, str] = {}
    spans: list[_Span] = []
    for path in paths:
        try:
            if path.suffix != ".json":
                spans += _spans(path)
            elif not path.name.endswith(".index.json"):
                settings = json.loads(path.read_bytes()).items()
                digests |= {
                    f"{key} of {path.name}": digest_of(json.dumps(value, sort_keys=True).encode())
                    for key, value in settings
                    if key not in _OF_THE_COPY
                }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}); download it again") from None
    fits = sum(span.size for span in spans) <= _BUDGET
    block = _BUDGET if fits else max(_PAGE, _BUDGET // (3 * len(spans)))
    with ThreadPoolExecutor(_READERS) as readers:
        return digests | dict(readers.map(lambda span: (span.name, _sample(span, block)), spans))


def _spans(path: Path) -> Iterator[_Span]:
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        yield _Span(path.name, str(size), path, 0, size)
        return
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > size:
            raise ValueError("its header is longer than it")
        header = json.loads(file.read(length))
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield _Span(name, f"{entry['dtype']} {entry['shape']}", path, 8 + length + start, end - start)


def _sample(span: _Span, block: int) -> str:
    spare = span.size - block
    pieces = [(0, span.size)] if span.size <= 3 * block else [(0, block), (spare // 2, block), (spare, block)]
    digest = hashlib.sha256(span.kind.encode())
    with span.path.open("rb", buffering=0) as file:
        for offset, size in pieces:
            digest.update(os.pread(file.fileno(), size, span.start + offset))
    return digest.hexdigest()[:16]
