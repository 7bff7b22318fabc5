"""Commands on a small layer, with the example package installed."""

import os
import resource
import sys
from functools import partial
from pathlib import Path

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.measure import timer
from rtp_llm_mori.routers.distributed import TorchDistributedRouter
from tests import commands

PLUGIN = Path(__file__).with_name("plugin")
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "expert_num": 5, "moe_k": 2}
FLAGS = ("--device", "cpu", *(word for name, size in SHAPE.items() for word in (f"--{name}", size)))


def small_config(**fields):
    return MoeConfig(**SHAPE | fields)


def with_plugin():
    """Install the example package, and time by its clock, on which our own parts take 10 ms each."""
    os.environ.pop("TRITON_INTERPRET", None)
    sys.path.insert(0, str(PLUGIN))
    from example_moe import Clock

    def slowed(kind, method):
        original = getattr(kind, method)

        def slow(self, *args):
            Clock.spend(10 * (type(self) is kind))
            return original(self, *args)

        setattr(kind, method, slow)

    timer.time, timer._MAX_REPEATS = Clock, 3
    slowed(TorchExperts, "run")
    slowed(TorchDistributedRouter, "combine")


def on_a_full_disk():
    with_plugin()
    resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))  # room for a few lines of the log


Command = partial(commands.Command, prepare=with_plugin)
run = partial(commands.run, prepare=with_plugin)
