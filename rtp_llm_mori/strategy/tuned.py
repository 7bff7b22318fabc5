"""Putting a tuning file's entries into a layer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, geometric_mean

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.config import MoeConfig, source_of
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import Strategy, choose, usable_strategies
from rtp_llm_mori.strategy.tuning_file import Entry, Timing, read_entries

_MOST_REASONS = 3


@dataclass(frozen=True)
class Choice:
    """A layer's strategy, with the entries that apply to it."""

    strategy: Strategy
    path: str = ""
    entries: tuple[Entry, ...] = ()
    notes: tuple[str, ...] = ()  # on the entries that do not

    @property
    def buckets(self) -> list[int]:
        return sorted(entry.tokens for entry in self.entries)

    def apply(self, router: Router | None, executor: Executor) -> None:
        for entry in self.entries:
            try:
                if router is not None:
                    router.pin(entry.tokens, entry.router_settings)
                executor.pin(entry.tokens * executor.case.config.moe_k, entry.executor_settings)
            except ValueError as error:
                raise ValueError(f"{self.path}, {entry}: {error}; correct the entry or tune again") from None

    def explain(self) -> str:
        applied = f"applied at {', '.join(map(str, self.buckets))} tokens a rank" if self.entries else "nothing applies"
        tuning = [f"{self.path}: {applied}"] if self.path else []
        return "\n  ".join([self.strategy.explain(), *tuning, *self.notes])


@dataclass(frozen=True)
class Tuned:
    """A tuning file's entries. Without a file there are none, and the defaults hold."""

    path: str
    entries: Sequence[Entry]

    @classmethod
    def read(cls, config: MoeConfig, coordinator: Coordinator) -> "Tuned":
        """Collective. Ranks may keep the file in different places, and it must say the same on all."""
        path = config.tuning_file
        with coordinator.all_or_none("reading the tuning file"):
            entries = read_entries(path, source_of(config, "tuning_file")) if path else []
        mine = {entry.identity: asdict(entry) for entry in entries}
        everyone = coordinator.exchange("the tuning file", mine)
        for identity, known in (item for theirs in everyone for item in theirs.items()):
            label, entry = f"the tuning file's entry for {Entry(**known)}", mine.get(identity)
            if any(identity not in theirs for theirs in everyone):
                coordinator.agree(label, {f"{label} for {known['key']}": "present" if entry else "absent"})
            if entry and any(theirs[identity] != known for theirs in everyone):
                coordinator.agree(label, {f"{name} in {label}": value for name, value in entry.items()})
        return cls(path, [Entry(**entry) for entry in everyone[0].values()])

    def fitting(self, case: LayerSpec) -> list[Entry]:
        return [entry for entry in self.entries if not entry.foreign_to(case) and not entry.stale()]

    def choose(self, case: LayerSpec) -> Choice:
        """The fastest measured strategy among those that the options allow."""
        default = choose(case)
        if not self.path:
            return Choice(default)
        fitting = self.fitting(case)
        allowed = {strategy.pair: strategy for strategy in usable_strategies(case)} if fitting else {}
        pair = fastest(fitting, allowed)
        notes = [f"{entry} was wrong: {entry.wrong}" for entry in fitting if entry.wrong]
        overall = fastest(fitting, [*allowed, *(entry.pair for entry in fitting)])
        if overall and overall != pair:
            notes.append(f"the fastest was {' + '.join(overall)}, which use_mori_ep, router or executor rules out")
        entries = tuple(entry for entry in fitting if entry.pair == pair)
        return Choice(allowed[pair] if pair else default, self.path, entries, (*notes, *self._not_used(case)))

    def _not_used(self, case: LayerSpec) -> list[str]:
        """Those that come nearest to fitting go first."""
        reasons: Counter[tuple[int, str]] = Counter()
        for entry in self.entries:
            if differences := entry.foreign_to(case):
                reasons[len(differences), f"foreign, for {', '.join(differences)}"] += 1
            elif differences := entry.stale():
                reasons[0, f"stale, from {', '.join(differences)}"] += 1
        ranked = sorted(reasons.items())
        notes = [f"not used: {count} {reason}" for (_, reason), count in ranked[:_MOST_REASONS]]
        if rest := sum(count for _, count in ranked[_MOST_REASONS:]):
            notes.append(f"not used: {rest} more, stale or foreign")
        return notes


def fastest(entries: Sequence[Entry], pairs: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
    """One pair for all buckets, since a layer keeps one copy of its weights. A tie goes to the earlier."""
    wrong = {entry.pair for entry in entries if entry.wrong}
    measured = {pair: {it.tokens: it for it in entries if it.pair == pair} for pair in pairs if pair not in wrong}
    best = None
    for pair, theirs in measured.items():
        shared = theirs.keys() & measured[best].keys() if best else set()
        if best and shared:
            challenger, holder = (_overall([measured[it][tokens] for tokens in sorted(shared)]) for it in (pair, best))
            best = pair if challenger.beats(holder) else best
        elif theirs and not best:
            best = pair
    return best


def _overall(entries: Sequence[Entry]) -> Timing:
    """Every bucket counts alike, however long it takes."""
    us = geometric_mean(entry.us for entry in entries)
    return Timing(us, us * fmean(entry.noise_us / entry.us for entry in entries))
