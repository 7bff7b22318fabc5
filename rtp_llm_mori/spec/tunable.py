"""How a router or an executor offers its launch settings to the tuner, and takes tuned ones."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from rtp_llm_mori.utils.json_file import build

Knobs = dict[str, dict[str, Any]]  # each knob's setting, as JSON holds it


class Tunable:
    """A knob is one thing to choose, such as a kernel's tile. A setting is a frozen dataclass of JSON scalars.

    A load is what the plan says of a round, so it is the same on all ranks: `size` for a router, and
    `expected_pairs` for an executor. Override the first three methods, and launch with `settings(load)`.
    """

    def __init__(self) -> None:
        self.pins: dict[int, dict[str, Any]] = {}
        self._in_force: dict[int, dict[str, Any]] = {}

    def default_settings(self, load: int) -> dict[str, Any]:
        """Every knob, with its untuned setting."""
        return {}

    def candidate_settings(self, knob: str, load: int) -> Iterable[Any]:
        """What is worth timing, the most promising first. Knobs are searched one after another."""
        return ()

    def check_setting(self, knob: str, setting: Any) -> None:
        """Raise ValueError if it cannot be launched. Defaults, candidates and a file's values all come here."""

    def settings(self, load: int) -> Mapping[str, Any]:
        """Every knob's setting. Once a load is known, this is one look-up."""
        if (found := self._in_force.get(load)) is None:
            found = self.default_settings(load) | self.pinned(load)
            for knob, setting in found.items():
                self.check_setting(knob, setting)
            self._in_force[load] = found
        return found

    def pinned(self, load: int) -> dict[str, Any]:
        """A pin serves the loads above half its own, up to its own."""
        return self.pins.get(min((top for top in self.pins if load <= top < 2 * load), default=0), {})

    def pin(self, load: int, knobs: Knobs) -> None:
        """Replace this load's pins. What is left out keeps its default, and a graph keeps what it captured."""
        defaults, pinned = self.default_settings(load), {}
        for knob, fields in knobs.items():
            if knob not in defaults:
                raise ValueError(f"{type(self).__name__} has no knob {knob!r}; it has {', '.join(defaults) or 'none'}")
            default = defaults[knob]
            pinned[knob] = build(type(default), asdict(default) | fields if isinstance(fields, dict) else fields)
            self.check_setting(knob, pinned[knob])
        self.pins[load] = pinned
        self._in_force.clear()
