"""A command for testing the launcher: `python -m tests.launched launched SCENARIO FOLDER --ep_size N`."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, MoeConfig
from rtp_llm_mori.cli import main
from rtp_llm_mori.cli.flags import add_flags, given_fields
from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks


def add_arguments(parser):
    parser.add_argument("scenario")
    parser.add_argument("folder", type=Path)
    add_rank_flags(parser)
    add_flags(parser)


def run(args):
    return on_ranks(work, args)


def work(args, device):
    config = MoeConfig.from_env(hidden_size=8, intermediate_size=8, expert_num=4, moe_k=2, **given_fields(args))
    with FusedMoeFactory(config) as factory:
        (args.folder / f"{os.getpid()}.pid").write_text(f"{dist.get_rank()} of {args.ep_size}")
        dist.barrier()
        if dist.get_rank() == 1 and args.scenario == "refuses":
            raise ValueError("this rank was given nonsense")
        if dist.get_rank() == 1 and args.scenario == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 1 and args.scenario == "waits":
            signal.pause()
        factory.drain()
    return 0


if __name__ == "__main__":
    from tests import launched

    main.COMMANDS = (launched,)
    sys.exit(main.main())
