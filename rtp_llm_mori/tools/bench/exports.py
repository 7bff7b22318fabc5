"""A table's rows as text and as CSV."""

import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from rtp_llm_mori.config import SHAPE_FIELDS
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.tools.bench.table import Measurement, Row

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
            times = (it.total_us, it.dispatch_us, it.experts_us, it.combine_us)
            share = f"{it.roofline_us / it.experts_us:.0%} {it.bound}"
            lines.append([*start, *times, share, f"{it.router} + {it.executor}{', tuned' if it.tuned else ''}"])
        else:
            lines.append([*start, *[None] * 5, row.status])
            if row.reason:
                failures.append(f"{row.status}: {case}: {row.reason}")
    headers = ("layer", "ranks", "routing", "tokens", "timing", "total us", "dispatch", "experts", "combine")
    return "\n".join([tabulate(lines, (*headers, "of roofline", "ran"), floatfmt=".1f"), *failures])


def write_csv(rows: Sequence[Row], path: Path) -> None:
    records = [_record(row) for row in rows]
    _write(path, list(dict.fromkeys(name for record in records for name in record)), records)


def write_for_planner(rows: Sequence[Row], path: Path) -> int:
    """AIConfigurator's MoE table: the experts' time in milliseconds, by all ranks' tokens. Returns its length."""
    records = {}
    for row in rows:
        case, config, it = row.case, row.case.problem.config, row.measurement
        dtype = FORMATS_BY_NAME[case.problem.format].aiconfigurator_name
        # It has no name for FP4 activations.
        if it and dtype and it.executor != "RocmExpertsFp4PerGroup":
            source = ("rtp_llm_mori", row.origin.get("rtp-llm-mori"), row.origin.get("card"), "moe", it.executor)
            key = (  # all that its loader tells rows apart by
                *(dtype, case.tokens * case.ep_size, config.hidden_size),
                *(config.intermediate_size, config.moe_k, config.expert_num, 1, case.ep_size, case.routing),
            )
            records[key] = dict(zip(_PLANNER_COLUMNS, (*source, *key, it.experts_us / 1e3), strict=True))
    _write(path, _PLANNER_COLUMNS, records.values())
    return len(records)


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
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in record.items()} for record in records)


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
