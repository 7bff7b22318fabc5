"""Load files and placement files. Their tables have SGLang's keys, so its own files, with no kind or version, open."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rtp_llm_mori.balancing.replicas import Array
from rtp_llm_mori.config import MoeConfig, source_of
from rtp_llm_mori.utils.json_file import replacing, require_replaceable

LOAD, PLACEMENT = "load file", "placement file"
_VERSION = 1
_TABLES = {LOAD: "logical_count", PLACEMENT: "physical_to_logical_map"}
_MOST_BYTES = 2**28
_MOST_LAYERS, _MOST_EXPERTS = 2**10, 2**14
_TORCH_MAGIC = (b"PK", b"\x80")  # a zip archive, or the bare pickle of older releases


def read_load(path: Path) -> Array:
    """float64 [layer, expert]. Stacked recordings are added up."""
    with _reading(path, LOAD) as (_, counts):
        if counts.ndim not in (2, 3):
            raise ValueError(f"its counts have shape {list(counts.shape)}, not [layers, experts] or a stack of those")
        if counts.shape[-2] > _MOST_LAYERS or counts.shape[-1] > _MOST_EXPERTS:
            raise ValueError(
                f"its shape, {list(counts.shape)}, is past {_MOST_LAYERS} layers or {_MOST_EXPERTS} experts"
            )
        if not (is_count := (counts >= 0) & (counts < 2.0**63)).all():
            raise ValueError(f"it has a count of {counts[~is_count][0]}")
        return counts.reshape(-1, *counts.shape[-2:]).sum(0, dtype=np.float64)


def write_load(path: Path, counts: Array) -> None:
    _write(path, LOAD, counts.astype(np.int64))


def read_placement(config: MoeConfig, ep_size: int) -> Array:
    """The expert in each slot of each layer of `config.placement_file`, which must suit this model and these ranks."""
    experts, spares = config.expert_num, config.redundant_expert
    with _reading(Path(config.placement_file).expanduser(), PLACEMENT) as (content, rows):
        if rows.ndim != 2 or not ((rows >= 0) & (rows < _MOST_EXPERTS) & (rows == rows.round())).all():
            raise ValueError("its map must be [layers, slots] of expert ids")
        rows = rows.astype(np.int64)
        if (found := content.get("expert_num", rows.max() + 1)) != experts or rows.max() >= experts:
            found = rows.max() + 1 if found == experts else found
            raise ValueError(f"it places {found} experts, and this model has {experts}")
        if config.layer_num not in (0, len(rows)):
            raise ValueError(f"it has {len(rows)} layers, and this model has {config.layer_num}, dense ones included")
        if (planned := content.get("ep_size", ep_size)) != ep_size:
            raise ValueError(f"it was planned for {planned} ranks, and there are {ep_size}")
        for layer, row in enumerate(rows):
            if not (copies := np.bincount(row, minlength=experts)).all():
                raise ValueError(f"layer {layer} drops expert {copies.argmin()}")
    if (planned := rows.shape[1] - experts) != spares:
        option = source_of(config, "redundant_expert")
        raise ValueError(
            f"{config.placement_file} has {planned} spare slots and {option} is {spares}; set it to {planned}"
        )
    return rows


def write_placement(path: Path, rows: Array, ep_size: int) -> None:
    _write(path, PLACEMENT, rows, expert_num=int(rows.max()) + 1, ep_size=ep_size)


def check_replaceable(path: Path, kind: str) -> None:
    """A mistyped path must not cost the user some other file."""
    require_replaceable(path)
    if path.exists() and path.stat().st_size:
        with suppress(ValueError), _reading(path, kind) as (content, _):
            if "kind" in content:
                return
        raise ValueError(f"{path} exists and is not one of this package's {kind}s; name another file, or remove it")


def _write(path: Path, kind: str, table: Array, **facts: int) -> None:
    check_replaceable(path, kind)
    head = json.dumps({"kind": kind, "version": _VERSION, **facts})[:-1]
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in table.tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(f'{head}, "{_TABLES[kind]}": [\n{rows}\n]}}\n')


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[tuple[dict[str, Any], Array]]:
    """The file's keys and its table. A `ValueError` in the block says what is wrong with the file."""
    try:
        content, key = _parse(path), _TABLES[kind]
        if not isinstance(content, dict) or key not in content:
            other = next((name for name, key in _TABLES.items() if isinstance(content, dict) and key in content), None)
            raise ValueError(f"it is a {other}" if other else f'it has no "{key}"')
        if (version := content.get("version", 1)) not in range(1, _VERSION + 1):
            raise ValueError(f"its version is {version!r}, and this release reads up to version {_VERSION}")
        yield content, _table(key, content[key])
    except (ValueError, RecursionError) as error:
        fix = "record one with save_load_file" if kind == LOAD else "make one with `rtp-llm-mori balance`"
        raise ValueError(f"{path} is not a usable {kind}: {error}; {fix}") from None


def _parse(path: Path) -> Any:
    if not path.is_file():
        raise ValueError("it is not a regular file" if path.exists() else "there is no such file")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
    if not (data := path.read_bytes()).startswith(_TORCH_MAGIC):
        try:
            return json.loads(data)
        except ValueError as error:
            raise ValueError(f"it is neither JSON nor a torch file ({error})") from None
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch's own message advises loading it unsafely
        raise ValueError("it is a damaged torch file, or holds more than tensors and plain values") from None


def _table(key: str, value: Any) -> Array:
    with suppress(ValueError, TypeError, RuntimeError):
        table = np.asarray(value)
        if table.dtype.kind in "iuf" and 0 < table.size <= _MOST_BYTES:
            return table
    raise ValueError(f'its "{key}" is not a table of numbers with rows of one length')
