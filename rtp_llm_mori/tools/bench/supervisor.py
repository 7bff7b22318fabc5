"""Running cases in a worker process, and starting another when one crashes or stalls."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection

from rtp_llm_mori.tools.bench.table import UNEXPECTED, BenchCase, Row
from rtp_llm_mori.tools.bench.worker import Started
from rtp_llm_mori.utils.processes import supervised

Launch = Callable[[Sequence[BenchCase], Connection], int]  # runs the cases on its ranks; it must pickle

_STARTING_S = 120  # importing torch from a cold disk is no stall
_EXIT_S = 10  # for a worker that has nothing more to do


def one_worker(launch: Launch, cases: Sequence[BenchCase], stall_s: float) -> Iterator[Row]:
    """The rows that one worker yields. The case that it dies or stalls in gets a row that says so."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with (
        tempfile.TemporaryDirectory(prefix="rtp-llm-mori-") as scratch,
        receiver,
        supervised(partial(_main, launch, cases, sender, scratch), with_descendants=True) as pool,
    ):
        sender.close()
        (worker,) = pool.processes
        running, timeout_s = None, max(stall_s, _STARTING_S)
        try:
            while receiver.poll(timeout_s):
                event, timeout_s = receiver.recv(), stall_s
                running = event.row if isinstance(event, Started) else None
                if not running:
                    yield event
            cause = f"stalled for {stall_s:g} s"
        except EOFError:
            worker.join(_EXIT_S)
            cause = f"the worker ended with status {worker.exitcode}"
    if running:
        yield replace(running, status=UNEXPECTED, reason=cause)


def _main(launch: Launch, cases: Sequence[BenchCase], sender: Connection, scratch: str, _: int) -> int:
    tempfile.tempdir = scratch  # a killed launcher cannot remove its own files
    os.dup2(2, 1)  # native libraries print on standard output, which is for the table
    return launch(cases, sender)
