"""Runs a command in a process of its own, which starts at once since it and its children are forked."""

import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.measure import timer
from rtp_llm_mori.routers.distributed import TorchDistributedRouter
from tests.ranks import CONTEXT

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

    timer.time, timer._MOST = Clock, 3
    slowed(TorchExperts, "run")
    slowed(TorchDistributedRouter, "combine")


@dataclass
class Result:
    status: int
    out: str
    err: str


class Command:
    def __init__(self, *words, prepare=with_plugin, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        self._err.touch()
        arguments = (list(map(str, words)), prepare, os.environ | variables, self._out, self._err)
        self.process = CONTEXT.Process(target=_main, args=arguments)
        self.process.start()

    def until(self, condition):
        """Returns the command's descendants at that moment."""
        deadline = time.monotonic() + 60
        while not condition(self._err.read_text()):
            assert self.process.is_alive() and time.monotonic() < deadline, self.finish()
            time.sleep(0.02)
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        self.process.join(120)
        self.process.kill()
        self.process.join()
        with self._folder:
            return Result(self.process.exitcode, self._out.read_text(), self._err.read_text())


def run(*words, **options):
    return Command(*words, **options).finish()


def all_end(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(runs, processes))


def _main(words, prepare, environment, out, err):
    from rtp_llm_mori.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes = partial(torch.multiprocessing.start_processes, start_method="fork")
    prepare()
    sys.exit(main(words))
