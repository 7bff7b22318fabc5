"""A table's rows as text, as CSV and as a picture."""

import csv
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from rtp_llm_mori.config import SHAPE_FIELDS
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.tools.bench import plot
from rtp_llm_mori.tools.bench.table import Measurement, Row
from rtp_llm_mori.utils.json_file import replacing, require_replaceable

CSV_NAME, PLOT_NAME, PLANNER_NAME = "results.csv", "results.png", "moe_perf.csv"
_PLANNER_COLUMNS = (
    *("framework", "version", "device", "op_name", "kernel_source", "moe_dtype", "num_tokens", "hidden_size"),
    *("inter_size", "topk", "num_experts", "moe_tp_size", "moe_ep_size", "distribution", "latency"),
)


def as_text(rows: Sequence[Row]) -> str:
    from tabulate import tabulate

    lines, failures = [], []
    for row in rows:
        case, it = row.case, row.measurement
        start = [str(case.problem), case.ep_size, case.routing, case.tokens, case.timing]
        if it:
            times = (it.total_us, it.noise_us, it.dispatch_us, it.experts_us, it.combine_us)
            share = f"{it.roofline_us / it.experts_us:.0%} {it.bound}"
            lines.append([*start, *times, share, f"{it.router} + {it.executor}{', tuned' if it.tuned else ''}"])
        else:
            lines.append([*start, *[None] * 6, row.status])
            if row.reason:
                failures.append(f"{row.status}: {case}: {row.reason}")
    headers = ("layer", "ranks", "routing", "tokens", "timing", "total us", "noise", "dispatch", "experts", "combine")
    return "\n".join([tabulate(lines, (*headers, "of roofline", "ran"), floatfmt=".1f"), *failures])


def write_csv(rows: Sequence[Row], path: Path) -> None:
    records = [_record(row) for row in rows]
    require_ours(path, rows)
    _write(path, list(dict.fromkeys(name for record in records for name in record)), records)


def write_plot(rows: Sequence[Row], path: Path) -> None:
    require_ours(path, rows)
    with replacing(path) as draft:
        plot.draw(rows, draft)


def write_for_planner(rows: Sequence[Row], path: Path) -> int:
    """AIConfigurator's MoE table: the experts' time in milliseconds, by all ranks' tokens. Returns its length."""
    require_ours(path, rows)
    # Its loader tells rows apart by these columns alone.
    records = {tuple(it[name] for name in _PLANNER_COLUMNS[5:-1]): it for it in map(_planner_record, rows) if it}
    _write(path, _PLANNER_COLUMNS, records.values())
    return len(records)


def require_ours(path: Path, rows: Collection[Row]) -> None:
    """A file may be replaced only if it holds nothing that these rows, now or while pending, would not give again."""
    require_replaceable(path)
    if not path.exists() or not path.stat().st_size:
        return
    if path.name == PLOT_NAME:
        is_ours = bool(rows) and plot.is_drawing(path)
    elif path.name == PLANNER_NAME:
        is_ours = _holds_only(path, [dict.fromkeys(_PLANNER_COLUMNS), *map(_planner_record, rows)])
    else:
        is_ours = _holds_only(path, [_record(state) for row in rows for state in (row, Row(row.case))])
    if not is_ours:
        raise FileExistsError(
            f"{path} is not what bench wrote from this folder's table; move it, or name another --out"
        )


def _holds_only(path: Path, records: Sequence[dict[str, Any]]) -> bool:
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file, suppress(csv.Error):
        lines = csv.reader(file)
        columns = next(lines, [])
        known = {tuple(_cell(record.get(name)) for name in columns) for record in records}
        names = {name for record in records for name in record}
        return names >= set(columns) and all(tuple(line) in known for line in lines if line)
    return False


def _planner_record(row: Row) -> dict[str, Any]:
    """Empty if the planner has no name for the row's format, or for MXFP4 with rounded activations."""
    case, config, it = row.case, row.case.problem.config, row.measurement
    dtype = FORMATS_BY_NAME[case.problem.format].aiconfigurator_name
    if not it or not dtype or it.executor in ("RocmExpertsFp4PerGroup", "RocmExpertsMxfp4Fp8"):
        return {}
    values = (
        *("rtp_llm_mori", row.origin.get("rtp-llm-mori"), row.origin.get("card"), "moe", it.executor, dtype),
        *(case.tokens * case.ep_size, config.hidden_size, config.intermediate_size, config.moe_k, config.expert_num),
        *(1, case.ep_size, case.routing, it.experts_us / 1e3),
    )
    return dict(zip(_PLANNER_COLUMNS, values, strict=True))


def _record(row: Row) -> dict[str, Any]:
    case, problem = row.case, row.case.problem
    measured = asdict(row.measurement) if row.measurement else {field.name: None for field in fields(Measurement)}
    return {
        "model": problem.model,
        **{name: problem.options[name] for name in SHAPE_FIELDS},
        "format": problem.format,
        **{name: getattr(case, name) for name in ("ep_size", "tokens", "routing", "timing")},
        "status": row.status,
        "reason": row.reason,
        **measured,
        "options": problem.settings,
        **row.origin,
    }


def _write(path: Path, columns: Sequence[str], records: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in record.items()} for record in records)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else str(value)
