"""One rank of a command: it joins the world, works, and reports its failure."""

import os
import socket
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rtp_llm_mori.cli.console import is_explained, report, show_log

Work = Callable[[Namespace, torch.device], int]


def run_spawned(work: Work, args: Namespace, kind: str, rank: int, **world: Any) -> int:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // world["world_size"], 1))
    show_log()
    return run_rank(work, args, kind, rank, rank=rank, **world)


def run_rank(work: Work, args: Namespace, kind: str, local_rank: int, **world: Any) -> int:
    """`kind` is "cpu" or "cuda", and `world` is for `init_process_group`."""
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    try:
        if kind == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo", **world)
        dist.barrier()  # or a rank that fails at once would break off one that is still connecting
        return work(args, device)
    except Exception as error:
        if not is_explained(error) or _first_to_fail_here():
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
