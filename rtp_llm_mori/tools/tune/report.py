"""What `tune` prints of a layer's entries."""

from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.strategy.tuned import fastest
from rtp_llm_mori.strategy.tuning_file import Entry


def report(problem: Problem, entries: Sequence[Entry], buckets: Sequence[int], path: Path) -> bool:
    """Returns whether the file now serves every bucket."""
    rows = [
        [entry.tokens, *entry.pair, None, None, None, f"wrong: {entry.wrong}"]
        if entry.wrong
        else [entry.tokens, *entry.pair, entry.default_us, entry.us, entry.default_us / entry.us, _changes(entry)]
        for entry in sorted(entries, key=lambda entry: entry.tokens)
    ]
    headers = ("tokens", "router", "executor", "default us", "tuned us", "speed-up", "retuned")
    if rows:
        print(f"\n{problem}\n{tabulate(rows, headers, floatfmt=('', '', '', '.1f', '.1f', '.2f'))}")
    if pair := fastest(entries, [entry.pair for entry in entries]):
        switch = " --use_mori_ep" if pair[0].startswith("mori") else ""
        print(f"Fastest: {' + '.join(pair)}. Run with --tuning_file {path}{switch}", flush=True)
    return bool(pair) and set(buckets) <= {entry.tokens for entry in entries if not entry.wrong}


def _changes(entry: Entry) -> str:
    return ", ".join([*entry.router_settings, *entry.executor_settings]) or "-"
