"""Runs a command's work on every rank: here, in new processes, or in the job that torchrun started."""

import logging
import os
import signal
import socket
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from rtp_llm_mori.cli.console import EXPLAINED, report, show_log
from rtp_llm_mori.cli.flags import given_fields, spellings
from rtp_llm_mori.config import MoeConfig

Work = Callable[[Namespace, torch.device], int]

MAX_LOCAL_RANKS = 64
_GRACE_S = 5  # for the other ranks to notice a failure and end by themselves


def add_rank_flags(parser: ArgumentParser) -> None:
    parser.add_argument(*spellings("ep_size"), type=int, metavar="N", help="ranks (default: 1, or torchrun's)")
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="cuda is AMD's name too; auto uses GPUs if there are any",
    )


def ranks_and_device(args: Namespace) -> tuple[int, str]:
    """How many ranks the flags or torchrun give, and "cpu" or "cuda". It starts nothing."""
    if dist.is_torchelastic_launched():
        size = int(os.environ["WORLD_SIZE"])
        if args.ep_size not in (None, size):
            raise ValueError(f"--ep_size is {args.ep_size} and torchrun started {size} ranks; drop the flag")
        return size, _device_type(args.device, int(os.environ["LOCAL_WORLD_SIZE"]))
    size = 1 if args.ep_size is None else args.ep_size
    if not 1 <= size <= MAX_LOCAL_RANKS:
        raise ValueError(f"--ep_size is {size}; it must be between 1 and {MAX_LOCAL_RANKS}")
    return size, _device_type(args.device, size)


def on_ranks(work: Work, args: Namespace) -> int:
    """Call `work(args, device)` on each rank of a gloo world. The exit status is 0 only if all return 0."""
    timeout = timedelta(seconds=MoeConfig.from_env(**given_fields(args)).timeout_s)
    size, kind = ranks_and_device(args)
    args.ep_size = size
    if dist.is_torchelastic_launched():
        return _run(work, args, kind, int(os.environ["LOCAL_RANK"]), timeout=timeout)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # local ranks need not listen on the network
    if size == 1:
        return _run(work, args, kind, 0, store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory(prefix="rtp-llm-mori-") as folder:
        world = {"init_method": f"file://{folder}/store", "world_size": size, "timeout": timeout}
        return _supervise(mp.start_processes(_spawned, (work, args, kind, world), size, join=False))


def _device_type(asked: str, local_ranks: int) -> str:
    cards = torch.cuda.device_count()
    if asked == "cpu" or (asked == "auto" and not cards):
        return "cpu"
    if local_ranks > cards:
        raise ValueError(
            f"{local_ranks} ranks need a GPU each, and this machine shows {cards}; lower --ep_size or pass --device cpu"
        )
    return "cuda"


def _supervise(ranks: Any) -> int:
    """Wait for the ranks. SIGTERM is passed on, so that a server can drain; nothing outlives this call."""
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    previous = signal.signal(signal.SIGTERM, lambda *_: [process.terminate() for process in ranks.processes])
    try:
        while not ranks.join(grace_period=_GRACE_S):
            pass
    except mp.ProcessExitedException as failure:
        if failure.signal_name:
            raise ChildProcessError(f"rank {failure.error_index} was ended by {failure.signal_name}") from None
        return int(failure.exit_code)
    finally:
        signal.signal(signal.SIGTERM, previous)
        for process in ranks.processes:
            process.kill()
            process.join()
    return 0


def _spawned(rank: int, work: Work, args: Namespace, kind: str, world: dict[str, Any]) -> None:
    # Python's handler cannot interrupt a collective. This is also the signal that a dying parent sends.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // world["world_size"], 1))
    show_log()
    sys.exit(_run(work, args, kind, rank, rank=rank, **world))


def _run(work: Work, args: Namespace, kind: str, local_rank: int, **world: Any) -> int:
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    try:
        if kind == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo", **world)
        dist.barrier()  # or a rank that fails at once would break off one that is still connecting
        return work(args, device)
    except Exception as error:
        if not isinstance(error, EXPLAINED) or _first_to_fail_here():
            report(error)
        return 1
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _first_to_fail_here() -> bool:
    """Ranks fail together and for one cause, which the user should read once."""
    if dist.group.WORLD is None:
        return True
    return dist.group.WORLD.get_group_store().add(f"rtp_llm_mori/failed/{socket.gethostname()}", 1) == 1
