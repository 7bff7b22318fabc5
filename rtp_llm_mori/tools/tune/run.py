"""What every rank does in `tune`, in order."""

from collections.abc import Sequence
from pathlib import Path

import torch

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.measure.memory import require_room
from rtp_llm_mori.measure.problem import Problem
from rtp_llm_mori.spec.plan import make_plan
from rtp_llm_mori.tools.tune.report import report
from rtp_llm_mori.tools.tune.results import Results
from rtp_llm_mori.tools.tune.tuner import SearchOptions, Tuner


def run_tune(
    problems: Sequence[Problem],
    token_counts: Sequence[int] | None,
    path: Path,
    device: torch.device,
    options: SearchOptions,
    again: bool,
) -> None:
    """Rank 0 reads and writes the file, whose lock the caller holds."""
    buckets = _buckets(token_counts, problems[0].config.max_tokens_per_rank)
    coordinator = Coordinator(None, problems[0].config.timeout_s)
    with coordinator.all_or_none("preparing to tune"):
        for problem in problems:
            require_room(problem.layer(device), coordinator.size, buckets[-1])
            if options.load:
                options.load.require_fit(problem.config)
        results = Results(path, again) if coordinator.rank == 0 else None
    coordinator.close("it has prepared to tune")
    untuned = []
    try:
        for problem in problems:
            entries = Tuner(problem, device, results, options).run(buckets)
            if results and not report(problem, entries, buckets, path):
                untuned.append(str(problem))
    finally:
        if results:
            results.store.save()
    if untuned:
        raise ValueError(f"no router and executor got through every bucket for {'; '.join(untuned)}; see why above")


def _buckets(asked: Sequence[int] | None, chunk_size: int) -> list[int]:
    """The sizes of round that these batches are run in."""
    counts = asked or [1 << bits for bits in range(chunk_size.bit_length() + 1)]
    return sorted({next(make_plan((count,), chunk_size).each_round()).size for count in counts})
