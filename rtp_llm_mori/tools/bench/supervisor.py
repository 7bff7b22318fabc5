"""Running cases in a worker process, and starting another when one crashes or stalls."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch.multiprocessing as mp

from rtp_llm_mori.tools.bench.table import UNEXPECTED, BenchCase, Row
from rtp_llm_mori.tools.bench.worker import Started

Launch = Callable[[Sequence[BenchCase], Connection], int]  # runs the cases on its ranks; it must pickle

_STARTING_S = 120  # importing torch from a cold disk is no stall
_PARTING_S = 10  # for a worker that has nothing more to do


def one_worker(launch: Launch, cases: Sequence[BenchCase], stall_s: float) -> Iterator[Row]:
    """The rows that one worker yields. The case that it dies or stalls in gets a row that says so."""
    news, outlet = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="rtp-llm-mori-") as scratch, news:
        with outlet:
            pool: Any = mp.start_processes(_main, (launch, cases, outlet, scratch), join=False)
        (worker,) = pool.processes
        running, patience = None, max(stall_s, _STARTING_S)
        try:
            while news.poll(patience):
                event, patience = news.recv(), stall_s
                running = event.row if isinstance(event, Started) else None
                if not running:
                    yield event
            cause = f"stalled for {stall_s:g} s"
        except EOFError:
            worker.join(_PARTING_S)
            cause = f"the worker ended with status {worker.exitcode}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.kill()
            worker.join()
    if running:
        yield replace(running, status=UNEXPECTED, reason=cause)


def _main(_: int, launch: Launch, cases: Sequence[BenchCase], outlet: Connection, scratch: str) -> None:
    os.setsid()  # so that one signal reaches all its ranks
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # which is what a dying parent sends
    tempfile.tempdir = scratch  # a killed launcher cannot remove its own files
    os.dup2(2, 1)  # native libraries print on standard output, which is for the table
    sys.exit(launch(cases, outlet))
