"""A table's rows as a picture."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rtp_llm_mori.bench.table import Measurement, Row


def draw(rows: Sequence[Row], path: Path) -> None:
    """Time against tokens: the layer, its experts beside their roofline, and dispatch and combine."""
    from matplotlib.figure import Figure

    curves: dict[str, dict[int, Measurement]] = defaultdict(dict)
    for row in rows:
        if it := row.measurement:
            case, tuned = row.case, ", tuning file" * bool(row.case.tuning_digest)
            ran = f"{case.ep_size} x {row.origin.get('card')}, {it.router} + {it.executor}, {case.timing}{tuned}"
            curves[f"{case.subject}, {case.routing}, {ran}".replace("$", r"\$")][case.tokens] = it
    figure = Figure(figsize=(13, 4 + 0.2 * len(curves)), layout="constrained")
    panels = {
        "layer": ("total_us",),
        "experts, and their roofline (dashed)": ("experts_us", "roofline_us"),
        "dispatch, and combine (dashed)": ("dispatch_us", "combine_us"),
    }
    for axes, (title, columns) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for number, (label, points) in enumerate(curves.items()):
            tokens = sorted(points)
            for column, style in zip(columns, ("o-", ".--"), strict=False):
                times = [getattr(points[count], column) for count in tokens]
                axes.plot(tokens, times, style, color=f"C{number}", label=label if column == "total_us" else None)
        axes.set(title=title, xlabel="tokens on each rank", ylabel="microseconds", xscale="log", yscale="log")
        axes.grid(alpha=0.3)
    if curves:
        figure.legend(loc="outside lower center", fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)
