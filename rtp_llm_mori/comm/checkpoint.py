"""Refusing ranks that load different checkpoints. Each holds other experts, so no layer could notice."""

import os
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.heartbeat import with_heartbeat
from rtp_llm_mori.utils.digests import digest_of, digest_of_tensor, digests_of_files

_TOPIC = "the checkpoint"
_MOST_NAMED = 3


def agree_on_checkpoint(
    coordinator: Coordinator,
    files: Iterable[str | os.PathLike[str]] = (),
    replicated: Mapping[str, Tensor] | None = None,
) -> None:
    """Collective. Raise ValueError on every rank, naming what differs, unless all have the same checkpoint.

    `files` are its config and all its weight files, wherever this rank keeps them. `replicated` are loaded
    tensors that every rank holds whole, such as the gates.
    """
    if coordinator.size == 1:
        return
    paths = sorted(map(Path, files))
    with coordinator.all_or_none(f"finding {_TOPIC}"):
        inodes = [(it.st_dev, it.st_ino, it.st_size, it.st_mtime_ns) for it in map(Path.stat, paths)]
    are_one_copy = _all_have(coordinator, (socket.gethostname(), inodes))
    with with_heartbeat(coordinator, f"reading {_TOPIC}"):
        digests = {} if are_one_copy else digests_of_files(paths)
        digests |= {f"{name} as loaded": digest_of_tensor(tensor) for name, tensor in (replicated or {}).items()}
    if _all_have(coordinator, sorted(digests.items())):
        return
    first, *others = coordinator.exchange(_TOPIC, digests)
    ranks = [rank for rank, theirs in enumerate(others, 1) if theirs != first]
    names = sorted({name for theirs in others for name, _ in first.items() ^ theirs.items()})
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    raise ValueError(
        f"ranks disagree on the checkpoint: that of rank {'/'.join(map(str, ranks))} differs from rank 0's in "
        f"{', '.join(names[:_MOST_NAMED])}{rest}; give every rank the same files, and replace any stale copy"
    )


def _all_have(coordinator: Coordinator, value: object) -> bool:
    return len(set(coordinator.exchange(_TOPIC, digest_of(repr(value).encode())))) == 1
