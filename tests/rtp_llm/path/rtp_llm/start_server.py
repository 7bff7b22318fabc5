"""The server's process tree: this process spawns a backend, which spawns the ranks. Each serves one batch."""

import json
import multiprocessing
import sys
from argparse import ArgumentParser
from pathlib import Path

import torch.distributed as dist

from rtp_llm import parts
from tests.mori import double
from tests.rtp_llm.scenario import Scenario


def main():
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("--checkpoint_path", type=Path)
    parser.add_argument("--specify_gpu_arch")  # of the MoRI double
    parser.add_argument("--dp_size", type=int)
    parser.add_argument("--phy2log_path", default="")
    args = parser.parse_args()
    scenario = Scenario(dp_size=args.dp_size, phy2log_path=args.phy2log_path)
    _spawn(_backend, [(scenario, parts.switches(sys.argv[1:], scenario.ranks(0)), args)])


def _backend(scenario, *rest):
    _spawn(_rank, [(rank, scenario, *rest) for rank in range(scenario.world_size)])


def _rank(rank, scenario, switches, args):
    folder = args.checkpoint_path
    if args.specify_gpu_arch:
        double.install(f"gfx{args.specify_gpu_arch}")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=scenario.world_size)
    from rtp_llm.server.backend_manager import BackendManager

    manager = BackendManager(scenario, switches)
    manager.start()
    layer = manager.layers()[0]
    report = {
        "error": manager.run(3 + 9 * rank),
        "router_class": type(layer.router).__name__,
        **layer.case.config.to_dict(),
    }
    manager.stop()
    (folder / f"{rank}.json").write_text(json.dumps(report))


def _spawn(target, each_args):
    processes = [multiprocessing.get_context("spawn").Process(target=target, args=args) for args in each_args]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
