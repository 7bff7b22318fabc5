"""A table's rows as a picture."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rtp_llm_mori.tools.bench.table import Measurement, Row

# Each panel's solid curve, and its dashed one.
_PANELS = {
    "layer, with its noise": ("total_us",),
    "experts, and their roofline (dashed)": ("experts_us", "roofline_us"),
    "dispatch, and combine (dashed)": ("dispatch_us", "combine_us"),
}
_COLOURS, _MARKERS = 10, "os^Dv"  # when matplotlib's colours run out, the marker changes
_INCHES, _DPI = 13, 110


def draw(rows: Sequence[Row], path: Path) -> None:
    """Time against tokens, on one scale. What all curves share is the title, and the legend has the rest."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    curves: dict[tuple[str, ...], dict[int, Measurement]] = defaultdict(dict)
    for row in rows:
        if row.measurement:
            curves[_facts(row, row.measurement)][row.case.tokens] = row.measurement
    total = len(curves)
    curves = dict(list(curves.items())[-_COLOURS * len(_MARKERS) :])  # more could not be told apart
    shared = [fact for fact in next(iter(curves), ()) if all(fact in facts for facts in curves)]
    counts = sorted({count for points in curves.values() for count in points})

    figure = Figure(figsize=(_INCHES, 4.5 + 0.1 * len(curves)), layout="constrained")
    cut = [f"the last {len(curves)} of {total} curves"] if total > len(curves) else []
    figure.suptitle(", ".join([*shared, *cut]) if curves else "no case was timed")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (title, columns) in zip(panels, _PANELS.items(), strict=True):
        for number, (facts, points) in enumerate(curves.items()):
            tokens, label = sorted(points), ", ".join(fact for fact in facts if fact not in shared)
            look = {"color": f"C{number}", "marker": _MARKERS[number // _COLOURS % len(_MARKERS)], "markersize": 4}
            for column, line in zip(columns, ("-", "--"), strict=False):
                times = [getattr(points[count], column) for count in tokens]
                axes.plot(tokens, times, linestyle=line, label=label if column == "total_us" else None, **look)
            if "total_us" in columns:
                noises = [points[count].noise_us for count in tokens]
                axes.errorbar(tokens, times, noises, fmt="none", color=f"C{number}")
        axes.set(title=title, xlabel="tokens on each rank", xscale="log", yscale="log")
        axes.set_xticks(counts[:: len(counts) // 10 + 1])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds")
    if len(curves) > 1:
        figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    figure.savefig(path, dpi=_DPI)


def is_drawing(path: Path) -> bool:
    """Whether a PNG has the width and the signature that `draw` gives it."""
    with path.open("rb") as file:
        head = file.read(128)
    return head[12:20] == b"IHDR" + (_INCHES * _DPI).to_bytes(4, "big") and b"Software\0Matplotlib" in head


def _facts(row: Row, measured: Measurement) -> tuple[str, ...]:
    """All that tells one curve from another."""
    case, problem = row.case, row.case.problem
    facts = (
        *(str(problem), case.routing, f"{case.ep_size} x {row.origin.get('card')}"),
        *(f"{measured.router} + {measured.executor}", case.timing),
        *(f"{name}={value}" for name, value in problem.settings.items() if name != "timeout_s"),
    )
    return tuple(fact.replace("$", r"\$") for fact in facts)
