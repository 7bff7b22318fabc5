"""Runs a command in a process of its own, which starts at once since it and its children are forked."""

import gc
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from tests.ranks import CONTEXT


@dataclass
class Result:
    status: int
    out: str
    err: str


class Command:
    def __init__(self, *words, prepare=None, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        self._err.touch()
        arguments = (list(map(str, words)), prepare, os.environ | variables, self._out, self._err)
        self.process = CONTEXT.Process(target=_main, args=arguments)
        self.process.start()

    @property
    def log(self):
        return self._err.read_text()

    def until(self, condition):
        """Returns the command's descendants at that moment."""
        deadline = time.monotonic() + 60
        while not condition(self.log):
            assert self.process.is_alive() and time.monotonic() < deadline, self.finish()
            time.sleep(0.02)
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        self.process.join(120)
        self.process.kill()
        self.process.join()
        with self._folder:
            return Result(self.process.exitcode, self._out.read_bytes().decode(), self.log)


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

    # Both as for test ranks, and for the same reasons.
    gc.freeze()
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes = partial(torch.multiprocessing.start_processes, start_method="fork")
    if prepare:
        prepare()
    sys.exit(main(words))
