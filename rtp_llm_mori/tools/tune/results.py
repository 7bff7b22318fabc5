"""The tuning file while `tune` adds to it."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.tuning_file import TUNING_FILE, Entry, key_of
from rtp_llm_mori.tools.store import Store


class Results:
    """With `again`, what the file holds is kept until it is measured anew, but is no result of this run."""

    def __init__(self, path: Path, again: bool) -> None:
        self.store = Store(TUNING_FILE, path, lambda entry: entry.identity)
        self._by_layer: dict[str, dict[str, Entry]] = defaultdict(dict)
        for identity, entry in () if again else self.store.entries.items():
            self._by_layer[_layer(entry.key)][identity] = entry

    def fitting(self, case: LayerSpec) -> list[Entry]:
        return [entry for entry in self._by_layer[_layer(key_of(case))].values() if not entry.stale()]

    def add(self, entry: Entry) -> None:
        self._by_layer[_layer(entry.key)][entry.identity] = entry
        self.store.add([entry])


def _layer(key: Mapping[str, Any]) -> str:
    return str(sorted((name, str(value).lower()) for name, value in key.items() if value is not None))
