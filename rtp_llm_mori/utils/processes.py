"""Worker processes that never outlive their parent."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.multiprocessing as mp

Main = Callable[[int], int | None]  # from a process's index to its exit status; it must pickle


@contextmanager
def supervised(main: Main, count: int = 1, *, with_descendants: bool = False) -> Iterator[mp.ProcessContext]:
    """Start `count` processes, and kill those that are left when the block ends.

    `with_descendants` kills theirs too. That takes a session for each, which Ctrl-C does not reach.
    """
    pool: Any = mp.start_processes(_enter, (main, with_descendants), count, join=False)
    try:
        yield pool
    finally:
        for process in pool.processes:
            if with_descendants:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in pool.processes:
            process.join()


def _enter(index: int, main: Main, own_session: bool) -> None:
    if own_session:
        os.setsid()
    # Python's handler cannot interrupt a collective. This is also the signal that a dying parent sends.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(main(index))
