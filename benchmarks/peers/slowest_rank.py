#!/usr/bin/env python3
"""Time the slowest of 8 ranks' experts under recorded DeepSeek-V3 loads, beside the fastest peer.

Each runs with the experts in order, and with a placement of its own. The ranks' work is timed one after another on
one Hopper GPU. Loads and placements are JSON with SGLang's keys, and are not part of this project.
"""

import argparse
import json
from pathlib import Path

import peers
import torch
from triton.testing import do_bench
from workload import MODELS, Batch, Forward, build_candidate, in_receive_buffer, random_experts

MODEL = MODELS["deepseek-v3"]
LAYERS = slice(2, None, 11)  # a sample of those that have experts
LOADS, PLACEMENT = "logical_count", "physical_to_logical_map"


def read(path: Path, key: str) -> torch.Tensor:
    """[layers, experts]."""
    try:
        table = torch.tensor(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"cannot read {key} from {path} ({type(error).__name__}: {error}); see --help") from None
    if table.shape[1:] != (MODEL.experts,):
        raise SystemExit(f"{key} in {path} has shape {list(table.shape)}; it must be [layers, {MODEL.experts}]")
    return table


def draw_ids(load: torch.Tensor, tokens: int) -> torch.Tensor:
    """Systematic sampling, which gives each expert exactly its recorded chance and no token an expert twice."""
    chance = (MODEL.top_k * load / load.sum()).clamp(max=1)
    order = torch.rand(tokens, MODEL.experts).argsort(1)
    points = torch.rand(tokens, 1) + torch.arange(MODEL.top_k)
    return order.gather(1, torch.searchsorted(chance[order].cumsum(1), points).clamp(max=MODEL.experts - 1))


def busiest_batches(ids: torch.Tensor, placement: torch.Tensor, ranks: int) -> list[Batch]:
    """What that many of the busiest ranks receive, each renumbered as rank 0."""
    slots, batches, local = placement.argsort()[ids], [], MODEL.local_experts
    for rank in (slots // local).flatten().bincount(minlength=MODEL.ep_size).topk(ranks).indices.tolist():
        renumbered = ((slots - local * rank) % MODEL.experts).int()
        received = renumbered[(renumbered < local).any(1)]
        x = torch.randn(len(received), MODEL.hidden, dtype=torch.bfloat16)
        batches.append(Batch(x, received, torch.rand(received.shape)))
    return batches


def microseconds(forward: Forward, batch: tuple) -> float:
    forward(*batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(*batch)
    return do_bench(graph.replay, warmup=2, rep=15, return_mode="median") * 1e3


def time_layer(
    candidate: Forward, rivals: list[Forward], ids: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor
) -> list[float]:
    """The slowest rank: the candidate's placed and in order, and then the fastest peer's in order and placed."""
    # In a small batch, time follows the experts that are read rather than the pairs, so any rank may be the slowest.
    ranks = 3 if len(ids) > 128 * MODEL.ep_size else MODEL.ep_size
    placements = (ours, torch.arange(MODEL.experts), theirs)
    by_us, in_order, by_them = (busiest_batches(ids, placement, ranks) for placement in placements)

    def our_time(batch: Batch) -> float:
        return microseconds(candidate, in_receive_buffer(batch, len(ids)))

    def their_time(batch: Batch) -> float:
        return min(microseconds(rival, batch) for rival in rivals)

    runs = ((our_time, by_us), (our_time, in_order), (their_time, in_order), (their_time, by_them))
    return [max(map(time, batches)) for time, batches in runs]


def main() -> None:
    here = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--candidate", required=True, help="as for compare.py")
    add("--placement", type=Path, help="the candidate's, without replicas, from `rtp-llm-mori balance`; else in order")
    add("--traffic", type=Path, default=here / "prefill_in1024.json", help="loads, as SGLang's issue 6017 has them")
    add("--peer-placement", type=Path, default=here / "eplb_placement.json", help="EPLB's, without replicas")
    add("--format", default="fp8", choices=["bf16", "fp8", "mxfp4"])
    add("--tokens", nargs="+", type=int, default=[16, 1024, 4096], help="per rank")
    args = parser.parse_args()

    torch.set_default_device("cuda")
    loads = read(args.traffic, LOADS)
    loads = loads[loads.sum(1) > 0]  # the first layers are dense
    in_order = torch.arange(MODEL.experts).expand(len(loads), -1)
    ours = read(args.placement, PLACEMENT)[-len(loads) :] if args.placement else in_order
    theirs = read(args.peer_placement, PLACEMENT)[-len(loads) :]
    experts = random_experts(MODEL, args.format)
    candidate = build_candidate(args.candidate, experts)
    rivals = [variants[0] for variants in peers.peers(experts).values()]
    for tokens in args.tokens:
        times = []
        for layer in range(len(loads))[LAYERS]:
            torch.manual_seed(layer)
            ids = draw_ids(loads[layer], tokens * MODEL.ep_size)
            times.append(time_layer(candidate, rivals, ids, ours[layer], theirs[layer]))
        placed, *others = torch.tensor(times).mean(0).tolist()
        before, plain, eplb = (f"{time:.0f} ({time / placed:.2f})" for time in others)
        ours_said, theirs_said = (
            f"candidate {placed:.0f} us, in order {before}",
            f"peer in order {plain}, with EPLB {eplb}",
        )
        print(f"{args.format} {tokens}: {ours_said}; {theirs_said}", flush=True)


if __name__ == "__main__":
    main()
