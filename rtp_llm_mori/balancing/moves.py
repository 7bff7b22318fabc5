"""The few moves that improve a placement which is in use."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from rtp_llm_mori.balancing.planner import best_swap
from rtp_llm_mori.balancing.replicas import Array, Replicas

MOST_STAGED = 4  # experts that one layer's move brings to a rank, or takes from it
_WORTH = 0.03  # of the mean load: the least that the busiest rank must shed
_SIGMAS = 3  # and it must stand out from the chance in so few tokens
_NEGLIGIBLE = 0.01
_SPARES_TRIED = 3


def improve(replicas: Replicas, load: Array, domains: list[Array]) -> tuple[float, Array] | None:
    """How many pairs the busiest rank would shed, and the expert in each slot then; None if it is not worth it."""
    mean, before = load.sum() / replicas.ep_size, replicas.rank_load(load).max()
    worth = max(_WORTH * mean, _SIGMAS * math.sqrt(mean), 1)
    if before - mean < worth:
        return None
    steps = islice(_descend(replicas, load, domains), MOST_STAGED * replicas.ep_size)
    path = [(before - busiest, step.experts) for busiest, step in steps]
    best = max((gain for gain, _ in path), default=0)
    return next((step for step in path if step[0] >= max(worth, best - _NEGLIGIBLE * mean)), None)


def _descend(start: Replicas, load: Array, domains: list[Array]) -> Iterator[tuple[float, Replicas]]:
    """One move after another, each with the busiest rank's load after it."""
    current, totals = start, start.rank_load(load)
    while totals.max() > (1 + _NEGLIGIBLE) * totals.mean():
        domain = next(ranks for ranks in domains if totals.argmax() in ranks)
        options = [
            Replicas(experts, start.ep_size)
            for experts in _relieve_busiest(current, load, domain)
            if _most_staged(start, experts) <= MOST_STAGED
        ]
        # By the sum of squares, which also falls when only one of two equally busy ranks is relieved.
        outcomes = [(option, option.rank_load(load)) for option in options]
        best, after = min([(current, totals), *outcomes], key=lambda outcome: outcome[1] @ outcome[1])
        if best is current:
            return
        current, totals = best, after
        yield totals.max(), current


def _most_staged(start: Replicas, experts: Array) -> int:
    changed = np.flatnonzero(experts != start.experts)
    ends = (changed, start.homes[experts[changed]])
    return max(np.bincount(start.ranks[slots], minlength=1).max() for slots in ends)


def _relieve_busiest(replicas: Replicas, load: Array, domain: Array) -> Iterator[Array]:
    """The best swap of two homes, and copies of the busiest rank's heaviest expert over idle ranks' spares."""
    experts, ranks, pairs = replicas.experts, replicas.ranks, replicas.slot_load(load)
    totals = np.bincount(ranks, pairs, replicas.ep_size)
    mine = np.flatnonzero(ranks == totals.argmax())
    holds = np.zeros((replicas.ep_size, len(load)), dtype=bool)
    holds[ranks, experts] = True
    may_go = np.isin(ranks, domain) & ~holds[ranks, experts[mine, None]]  # [my slot, the slot that it would take]
    is_home = replicas.homes[experts] == np.arange(len(experts))
    may_come = is_home & ~holds[totals.argmax(), experts]
    if pair := best_swap(pairs, ranks, totals, may_go & may_come & is_home[mine, None]):
        swapped = experts.copy()
        swapped[pair] = experts[pair[::-1]]
        yield swapped
    spares = replicas.spares[may_go[:, replicas.spares].any(0)]
    for spare in spares[np.lexsort((pairs[spares], totals[ranks[spares]]))][:_SPARES_TRIED]:
        copied = experts.copy()
        copied[spare] = experts[mine[np.where(may_go[:, spare], pairs[mine], -1).argmax()]]
        yield copied
