"""How a layer's memory grows with the number of calls, and its time and memory with the batch."""

import argparse
import ctypes
import re
import sys
import time
from pathlib import Path

import torch

from rtp_llm_mori import FusedMoe, FusedMoeFactory, MoeConfig
from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks
from rtp_llm_mori.measure.reference import Batch, RandomLayer

CONFIG = MoeConfig(hidden_size=512, intermediate_size=64, expert_num=8, moe_k=2, max_tokens_per_rank=512)
BATCHES = (4096, 40960)
MIB = 2**20
LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def in_use(device: torch.device) -> int:
    """Bytes on the host and on the card."""
    LIBC.malloc_trim(0)
    return resident() + (torch.cuda.memory_allocated() if device.type == "cuda" else 0)


def peak_of_a_call(moe: FusedMoe, batch: Batch, device: torch.device) -> int:
    before = in_use(device)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    moe(*batch)
    return resident("VmHWM") + (torch.cuda.max_memory_allocated() if device.type == "cuda" else 0) - before


def seconds_of_a_call(moe: FusedMoe, batch: Batch) -> float:
    start = time.perf_counter()
    moe(*batch)[0, 0].item()
    return time.perf_counter() - start


def work(args: argparse.Namespace, device: torch.device) -> int:
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**16)  # so that a freed tensor leaves the process at once
    layer = RandomLayer(CONFIG, device=device)
    with FusedMoeFactory(CONFIG) as factory:
        moe, rank, lines = factory.create(layer.weights(factory.local_experts)), factory.coordinator.rank, []
        factory.warmup()
        small = [layer.batch((tokens + 5 * rank) % 33, seed=tokens) for tokens in range(33)]
        for call in range(1, args.calls + 1):
            moe(*small[call % len(small)])
            if call % max(args.calls // 10, 1) == 0:
                lines.append(f"after {call} calls: {in_use(device) / MIB:.2f} MiB")

        batches = [layer.batch(tokens, seed=rank) for tokens in BATCHES]
        timings = zip(*([seconds_of_a_call(moe, batch) for batch in batches] for _ in range(15)), strict=True)
        for batch, seconds in zip(batches, timings, strict=True):
            output = batch[0].nbytes
            beside = peak_of_a_call(moe, batch, device) - output
            lines.append(
                f"{len(batch[0])} tokens a rank: {1e3 * min(seconds):.1f} ms, "
                f"{output / MIB:.1f} MiB of output, at most {beside / MIB:.1f} MiB beside it"
            )
    if rank == 0:
        print("\n".join(lines))
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    add_rank_flags(parser)
    sys.exit(on_ranks(work, parser.parse_args()))
