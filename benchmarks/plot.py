"""Draw the speed-up over the fastest peer, from the JSON that `peers/compare.py` writes."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()

    rows = json.loads(args.results.read_text())
    formats, models, tokens = (list(dict.fromkeys(row[key] for row in rows)) for key in ("format", "model", "tokens"))
    figure = Figure(figsize=(3.4 * len(formats), 3.2), layout="constrained")
    panels = figure.subplots(1, len(formats), sharey=True, squeeze=False)[0]
    for panel, format in zip(panels, formats, strict=True):
        for model in models:
            chosen = [row for row in rows if (row["format"], row["model"]) == (format, model)]
            ratios = [row["best_peer"] / row["candidate"] for row in chosen]
            panel.semilogx([row["tokens"] for row in chosen], ratios, "o-", label=model)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=format.upper(), xlabel="tokens a rank")
        panel.set_xticks(tokens, map(str, tokens))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("fastest peer's time / ours")
    panels[0].legend()
    figure.suptitle(rows[0]["gpu"])
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
