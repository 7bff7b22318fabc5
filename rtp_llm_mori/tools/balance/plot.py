"""The ranks' loads as a picture."""

from pathlib import Path

from rtp_llm_mori.balancing.replicas import Array, imbalance
from rtp_llm_mori.utils.json_file import replacing


def draw(layers: Array, loads: dict[str, Array], path: Path) -> None:
    """For each placement's [layer, rank] loads, a band from the idlest rank to the busiest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4))
    axes = figure.subplots(gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.12, "top": 0.92})
    for colour, (name, load) in zip(("C1", "C0"), loads.items(), strict=True):
        busiest, idlest = imbalance(load), load.min(1) / load.mean(1)
        axes.fill_between(layers, idlest, busiest, color=colour, alpha=0.25, linewidth=0)
        axes.plot(layers, busiest, color=colour, marker=".", label=f"{name}: the busiest has {busiest.mean():.2f}")
    axes.set(title="From the idlest rank to the busiest", xlabel="layer", ylabel="load over the mean", ylim=0)
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)
