"""Runs a function on real processes that form a gloo world."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# Ranks fork from a server that has imported these, which saves each of them seconds.
PRELOADED = ["torch", "pytest", "rtp_llm_mori.factory"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED)

IS_TRITON_3_6 = next((each.version.startswith("3.6.") for each in distributions(name="triton")), False)
needs_amd_interpreter = pytest.mark.skipif(IS_TRITON_3_6, reason="Triton 3.6 cannot interpret FNUZ or dot_scaled")


@dataclass
class Outcome:
    value: object = None
    error: str | None = None
    exit_code: int | None = None  # None if the rank had to be killed


def poison_fresh_memory():
    """`torch.empty` then gives NaN and the largest integer, so that reading what nobody wrote shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)


def interpreting():
    """Makes Triton kernels that are imported from now on run on this rank's CPU."""
    os.environ["TRITON_INTERPRET"] = "1"
    if IS_TRITON_3_6:
        _mend_loop_bounds()
    poison_fresh_memory()
    return torch.device("cpu")


def try_ranks(size, function, *args, deadline_s=120, expendable=()):
    """`function(*args)` on each rank. Ranks in `expendable` are killed once the others have ended."""
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, Path(folder), dict(os.environ), function, args)
        processes = [CONTEXT.Process(target=_rank_main, args=(rank, *shared)) for rank in range(size)]
        deadline = time.monotonic() + deadline_s
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                process.join(0 if rank in expendable else max(deadline - time.monotonic(), 0))
            exit_codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        files = [Path(folder, str(rank)) for rank in range(size)]
        results = [torch.load(file, weights_only=False) if file.exists() else (None, None) for file in files]
        return [Outcome(*result, exit_code) for result, exit_code in zip(results, exit_codes, strict=True)]


def run_ranks(size, function, *args, **limits):
    """Each rank's return value. Any rank that raises, crashes or hangs fails the test."""
    outcomes = try_ranks(size, function, *args, **limits)
    failures = [
        f"rank {rank}, exit code {outcome.exit_code}: {outcome.error}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error or outcome.exit_code != 0
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def _mend_loop_bounds():
    """Triton 3.6's interpreter calls `int` on an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def own_gpu():
    """This rank's card. Ranks share cards only under `--share-gpu`, where NCCL must take them for hosts."""
    rank, cards = dist.get_rank(), torch.cuda.device_count()
    if dist.get_world_size() > cards:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % cards)
    return torch.device("cuda", rank % cards)


def _let_triton_interpret():
    """Triton's own library was decorated for the compiler on import, before a rank could set TRITON_INTERPRET."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        twin = cache(interpreter.InterpretedFunction)
        sys.modules["triton"].JITFunction.__call__ = lambda self, *args, **named: twin(self.fn)(*args, **named)


def _rank_main(rank, size, folder, environment, function, args):
    gc.freeze()  # or the first collection would copy every page that the server shares
    # gloo's reader spins until a sender lets go of its lock, so on few cores it must not preempt the sender.
    with suppress(OSError):  # some container runtimes have only the normal policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _let_triton_interpret()
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    dist.barrier()  # or a rank that ends at once would break off one that is still connecting
    try:
        result = function(*args), None
    except BaseException:
        result = None, traceback.format_exc()
    torch.save(result, folder / str(rank))
