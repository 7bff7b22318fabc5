"""The findings, as text while they come and as JSON at the end."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, TextIO

from rtp_llm_mori.tools.check.environment import Device, Verdicts
from rtp_llm_mori.tools.check.outcome import Outcome
from rtp_llm_mori.tools.check.timings import PairTiming


@dataclass
class Report:
    devices: list[Device]  # by rank
    libraries: dict[str, str | None]
    environment: dict[str, str]
    config: dict[str, Any]
    verdicts: list[Verdicts]
    trials: list[Outcome] = field(default_factory=list)
    features: list[Outcome] = field(default_factory=list)
    timings: list[PairTiming] = field(default_factory=list)
    logits: Outcome | None = None

    @property
    def failures(self) -> list[str]:
        if not self.trials:
            return ["no router and executor can run under these options; the verdicts say why"]
        places: list[tuple[Outcome | PairTiming, str]] = [
            *((each, f"capacity {each.capacity}") for each in (*self.trials, self.logits) if each),
            *((each, f"feature {each.feature}") for each in self.features),
            *((each, f"{each.tokens} tokens") for each in self.timings),
        ]
        return [f"{each.format} on {each.strategy}, {where}: {each.failure}" for each, where in places if each.failure]

    def to_json(self) -> str:
        return json.dumps({"passed": not self.failures, "failures": self.failures} | asdict(self), indent=2)


class Printer:
    """Names each trial before it starts, since a stalled kernel ends the process without another word."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def say(self, text: str = "", end: str = "\n") -> None:
        if self._stream:
            print(text, end=end, file=self._stream, flush=True)

    def environment(self, report: Report) -> None:
        self.say("Devices")
        for rank, each in enumerate(report.devices):
            units = "CUs" if each.arch.startswith("gfx") else "SMs"
            card = "" if each.arch == "cpu" else f", {each.name} ({each.arch}, {each.num_sms} {units})"
            self.say(f"  rank {rank}: {each.device} on {each.host}{card}")
        self.say("Libraries")
        for name, found in (report.libraries | report.environment).items():
            self.say(f"  {name}: {'absent' if found is None else found}")
        self._verdicts(report.verdicts)
        shape = "hidden_size {hidden_size}, intermediate_size {intermediate_size}, {expert_num} experts, top {moe_k}"
        self.say(f"Worst row's relative error at each capacity ({shape.format(**report.config)})")

    def outcome(self, outcome: Outcome) -> None:
        self.say("FAILED" if outcome.failure else f"{outcome.error:.1e}", end="")

    def timings(self, timings: list[PairTiming]) -> None:
        for each in timings:
            result = "FAILED" if each.failure else f"{each.total_us} ({each.experts_us}), {each.timing}"
            self.say(f" | {each.tokens}: {result}", end="")

    def summary(self, report: Report) -> None:
        for failure in report.failures:
            self.say(f"FAILED: {failure}")
        if not report.failures:
            rest = "the logits" if report.logits else f"{len(report.features)} of features"
            self.say(f"Passed: {len(report.trials)} trials, and {rest}.")

    def _verdicts(self, verdicts: list[Verdicts]) -> None:
        """What a router or executor says of several formats alike is said once."""
        formats: dict[str, dict[str, list[str]]] = {}
        for each in verdicts:
            for part, verdict in each.parts.items():
                formats.setdefault(part, {}).setdefault(verdict, []).append(each.format)
        self.say("Routers and executors")
        for part, said in formats.items():
            for verdict, names in said.items():
                which = "" if len(names) == len(verdicts) else f" ({', '.join(names)})"
                self.say(f"  {part}{which} {verdict}")
        self.say("Chosen under these options")
        for each in verdicts:
            self.say(f"  {each.format}: {each.chosen}".replace("\n", "\n  "))
