"""A package that adds a router and two executors. They take no real time, but move a clock that tests can read."""

import os
import signal
import time
from dataclasses import dataclass

from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.routers.distributed import TorchDistributedRouter


class Clock:
    now = 0.0

    @classmethod
    def spend(cls, ms):
        cls.now += ms / 1e3

    @classmethod
    def perf_counter(cls):
        cls.now += 1e-12  # so that nothing takes no time at all
        return cls.now


@dataclass(frozen=True)
class Gear:
    name: str


# Milliseconds on even and on odd ranks.
GEARS = {
    "usual": (8, 8),
    "barely_better": (7.99, 7.99),
    "better": (4, 5),
    "lopsided": (2, 12),
    "wrong_on_the_last_rank": (1, 1),
    "writes_nothing": (1, 1),
    "raises": (1, 1),
}
MISHAPS = {
    "raise": lambda: 1 / 0,
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stall": lambda: time.sleep(600),
}


class GearedExperts(TorchExperts):
    """EXAMPLE_MISHAPS, such as "3:crash 5:stall", says what the last rank does at which tokens a rank."""

    name = "geared"

    def default_settings(self, load):
        return {"gear": Gear("usual")}

    def candidate_settings(self, knob, load):
        extra = os.environ.get("EXAMPLE_GEARS", "").split()
        return map(Gear, [*extra, *GEARS] if load > self.case.config.moe_k else ["barely_better"])

    def check_setting(self, knob, setting):
        if setting.name not in (*GEARS, *MISHAPS):
            raise ValueError(f"there is no gear {setting.name}")

    def run(self, rows, out, expected_pairs):
        gear, placement = self.settings(expected_pairs)["gear"].name, self.case.placement
        is_last = placement.rank == placement.ep_size - 1
        mishaps = dict(word.split(":") for word in os.environ.get("EXAMPLE_MISHAPS", "").split())
        mishap = mishaps.get(str(expected_pairs // self.case.config.moe_k), gear) if is_last else None
        if mishap in MISHAPS:
            MISHAPS[mishap]()
        if gear == "raises" and is_last:
            raise RuntimeError("out of resources")
        Clock.spend(GEARS[gear][placement.rank % 2])
        if gear != "writes_nothing":
            super().run(rows, out, expected_pairs)
        if gear == "wrong_on_the_last_rank" and is_last:
            out[-1] *= 1.5
            out[0] += 1


class HastyExperts(TorchExperts):
    """The fastest of all, because it skips every token's last slot."""

    name = "hasty"

    def run(self, rows, out, expected_pairs):
        Clock.spend(0.5)
        super().run(rows._replace(weights=rows.weights[:, :-1], ids=rows.ids[:, :-1]), out, expected_pairs)


@dataclass(frozen=True)
class Lanes:
    count: int


class LanedRouter(TorchDistributedRouter):
    """More lanes speed dispatch up and slow combine down, so only their sum shows the best: 2."""

    name = "laned"

    def default_settings(self, load):
        return {"lanes": Lanes(1)}

    def candidate_settings(self, knob, load):
        return [Lanes(2), Lanes(8)]

    def dispatch(self, tokens, size, out):
        handle = super().dispatch(tokens, size, out)
        handle.lanes = self.settings(size)["lanes"].count
        Clock.spend(4 / handle.lanes)
        return handle

    def combine(self, handle):
        Clock.spend(handle.lanes)
        super().combine(handle)
