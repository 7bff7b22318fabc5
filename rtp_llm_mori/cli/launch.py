"""Runs a command's work on every rank: here, in new processes, or in the job that torchrun started."""

from __future__ import annotations

import logging
import os
import signal
import tempfile
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from rtp_llm_mori.cli.flags import given_fields, spellings
from rtp_llm_mori.config import MoeConfig

if TYPE_CHECKING:
    from torch.multiprocessing import ProcessContext

    from rtp_llm_mori.cli.rank import Work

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


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def ranks_and_device(args: Namespace) -> tuple[int, str]:
    """How many ranks the flags or torchrun give, and "cpu" or "cuda". It starts nothing."""
    if under_torchrun():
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
    from torch.distributed import HashStore

    from rtp_llm_mori.cli.rank import run_rank, run_spawned
    from rtp_llm_mori.utils.processes import supervised

    timeout = timedelta(seconds=MoeConfig.from_env(**given_fields(args)).timeout_s)
    size, kind = ranks_and_device(args)
    args.ep_size = size
    if under_torchrun():
        return run_rank(work, args, kind, int(os.environ["LOCAL_RANK"]), timeout=timeout)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # local ranks need not listen on the network
    if size == 1:
        return run_rank(work, args, kind, 0, store=HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory(prefix="rtp-llm-mori-") as folder:
        world: dict[str, Any] = {"init_method": f"file://{folder}/store", "world_size": size, "timeout": timeout}
        with supervised(partial(run_spawned, work, args, kind, **world), size) as ranks:
            return _wait_for(ranks)


def _device_type(asked: str, local_ranks: int) -> str:
    import torch

    cards = torch.cuda.device_count()
    if asked == "cpu" or (asked == "auto" and not cards):
        return "cpu"
    if local_ranks > cards:
        raise ValueError(
            f"{local_ranks} ranks need a GPU each, and this machine shows {cards}; lower --ep_size or pass --device cpu"
        )
    return "cuda"


def _wait_for(ranks: ProcessContext) -> int:
    """SIGTERM is passed on, so that a server can drain."""
    from torch.multiprocessing import ProcessExitedException

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    previous = signal.signal(signal.SIGTERM, lambda *_: [process.terminate() for process in ranks.processes])
    try:
        while not ranks.join(grace_period=_GRACE_S):
            pass
    except ProcessExitedException as failure:
        if failure.signal_name:
            raise ChildProcessError(f"rank {failure.error_index} was ended by {failure.signal_name}") from None
        return int(failure.exit_code)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
