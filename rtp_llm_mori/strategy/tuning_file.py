"""What the tuner writes and the factory reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rtp_llm_mori.config import SHAPE_FIELDS
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.utils.json_file import StoredFormat
from rtp_llm_mori.utils.versions import kernel_libraries

_LEAST_GAIN = 0.03  # however steady the repeats were: a smaller gain may be a loss on the next batch


class Timing(NamedTuple):
    us: float  # the median over the repeats, of the slowest rank
    noise_us: float  # half their interquartile range
    stages_us: Sequence[Sequence[float]] = ()  # medians, by rank and stage

    def beats(self, other: "Timing") -> bool:
        return other.us - self.us > max(self.noise_us + other.noise_us, _LEAST_GAIN * other.us)


@dataclass(frozen=True)
class Entry:
    """One router and executor, measured through the layer at one token bucket."""

    key: dict[str, Any]
    versions: dict[str, Any]
    tokens: int  # on each rank
    router: str
    executor: str
    router_settings: dict[str, Any] = field(default_factory=dict)  # by knob; only where the default lost
    executor_settings: dict[str, Any] = field(default_factory=dict)
    us: float = 0
    noise_us: float = 0
    default_us: float = 0
    timing: str = ""  # graph or eager
    wrong: str | None = None  # how the pair missed the reference; it then has no time
    load: str = ""  # the recorded load that routed its batches, if any

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError(f"tokens is {self.tokens}; it must be at least 1")
        if not self.wrong and (self.us <= 0 or self.noise_us < 0):
            raise ValueError(f"us is {self.us} and noise_us is {self.noise_us}; a time must be positive")

    def __str__(self) -> str:
        return f"{self.router} + {self.executor} at {self.tokens} tokens"

    @property
    def pair(self) -> tuple[str, str]:
        return self.router.lower(), self.executor.lower()

    @property
    def identity(self) -> str:
        """Of two entries that share this, the later counts."""
        return f"{self} for {sorted(self.key.items())} with {sorted(self.versions.items())}".lower()

    def foreign_to(self, case: LayerSpec) -> list[str]:
        return _differences(self.key, key_of(case))

    def stale(self) -> list[str]:
        return _differences(self.versions, kernel_libraries())


def _from_version_1(entry: Any) -> Any:
    """Version 1 had other names for the fields of the Triton executor's tiles."""
    names = {"tokens": "block_m", "outputs": "block_n", "depth": "block_k", "widths": "tail_sizes", "bands": "m_splits"}
    match entry:
        case {"executor": str(executor), "executor_settings": dict(tiles)} if executor.lower() == "triton":
            for knob, tile in tiles.items():
                if isinstance(tile, dict):
                    if isinstance(tile.get("tokens_left"), bool):
                        tile["swap_ab"] = not tile.pop("tokens_left")
                    tiles[knob] = {names.get(name, name): value for name, value in tile.items()}
    return entry


TUNING_FILE = StoredFormat("tuning file", 2, Entry, [_from_version_1])


def read_entries(path: str, source: str = "tuning_file") -> list[Entry]:
    """`source` is the option or variable that gave the path."""
    try:
        return TUNING_FILE.read(Path(path).expanduser())
    except OSError as error:
        raise type(error)(f"{source} is {path}: {error.strerror}; pass a file that `tune` wrote") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def key_of(case: LayerSpec) -> dict[str, Any]:
    """What a measurement holds for, libraries aside."""
    card, config = case.hardware, case.config
    return {
        "device": card.name,
        "arch": card.arch,
        "processors": card.num_sms,
        "ranks_per_node": list(case.ranks_per_node),
        "format": case.format.name,
        "dtype": str(case.dtype).removeprefix("torch."),
        **{name: getattr(config, name) for name in (*SHAPE_FIELDS, "fp4_activations", "wire_format")},
        **({"fp8_activations": True} if config.fp8_activations else {}),  # absent means off
    }


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} {theirs.get(name)} (here {ours.get(name)})"
        for name in {**ours, **theirs}
        if str(theirs.get(name)).lower() != str(ours.get(name)).lower()
    ]
