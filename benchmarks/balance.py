"""The slowest rank over the ideal, in a cost model, with the slots that the layer's own map chooses.

An expert's slot that gets any token costs max(1, pairs / 96). The placement is planned on one load file and
run on another. It needs no GPU.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from rtp_llm_mori import ErrorFlags, LayerSpec, MoeConfig
from rtp_llm_mori.balancing.files import read_load
from rtp_llm_mori.balancing.planner import Topology, plan
from rtp_llm_mori.balancing.replicas import LIGHT_PAIRS, Replicas
from rtp_llm_mori.balancing.sampling import draw_ids
from rtp_llm_mori.formats import BF16
from rtp_llm_mori.layer.expert_map import ExpertMap, RealRows
from rtp_llm_mori.spec.layer_spec import probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.plan import make_plan

POOL = 2**14  # tokens drawn for a layer, from which batches are drawn in turn


def expert_map(replicas, moe_k, device):
    experts, slots = len(replicas.homes), len(replicas.experts)
    config = MoeConfig(expert_num=experts, moe_k=moe_k, redundant_expert=slots - experts)
    case = LayerSpec(config, probe(device), Placement(slots, replicas.ep_size), BF16, torch.bfloat16)
    return ExpertMap(case, replicas, RealRows(device), ErrorFlags(device, experts))


def chosen_pairs(replicas, batches):
    """Each rank maps its own batch, knowing nothing of the others'."""
    mapper = expert_map(replicas, batches.shape[2], torch.device("cpu"))
    step = make_plan((batches.shape[1],) * len(batches), 4096)
    slots = [mapper(step, torch.ones(ids.shape), ids)[1] for ids in torch.from_numpy(batches)]
    return torch.cat(slots).flatten().bincount(minlength=len(replicas.experts)).numpy()


def even_pairs(replicas, batches):
    """Each pair goes to any of its expert's slots, as in vLLM."""
    ids, copies = batches.ravel(), replicas.spare_counts + 1
    turn = (copies.cumsum() - copies)[ids] + np.random.default_rng(0).integers(copies[ids])
    return np.bincount(replicas.experts.argsort()[turn], minlength=len(replicas.experts))


def cost(pairs):
    return np.where(pairs > 0, np.maximum(pairs / LIGHT_PAIRS, 1), 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan_on", type=Path)
    parser.add_argument("run_on", type=Path)
    parser.add_argument("--ep_size", type=int, default=8)
    parser.add_argument("--moe_k", type=int, default=8)
    parser.add_argument("--spares", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--tokens", type=int, nargs="+", default=[2, 16, 128, 256, 512, 1024, 4096], help="per rank")
    args = parser.parse_args()

    ranks, random, ratios = args.ep_size, np.random.default_rng(0), {}
    for layer, (planned, load) in enumerate(zip(read_load(args.plan_on), read_load(args.run_on), strict=True)):
        if not load.any():
            continue
        columns = {"in order": (Replicas(np.arange(len(load)), ranks), chosen_pairs)}
        for spares in (0, *args.spares):
            replicas = Replicas(plan(planned, Topology(len(load), spares, (ranks,))), ranks)
            columns[f"{spares} spares"] = replicas, chosen_pairs
            if spares:
                columns[f"{spares}, split evenly"] = replicas, even_pairs
        pool = draw_ids(load, POOL, args.moe_k, layer)
        for tokens in args.tokens:
            batches = pool[random.integers(POOL, size=(ranks, tokens))]
            ideal = cost(np.bincount(batches.ravel())).sum() / ranks
            slowest = [np.bincount(it.ranks, cost(pairs(it, batches))).max() for it, pairs in columns.values()]
            ratios.setdefault(tokens, []).append(np.array(slowest) / ideal)
    print(f"| tokens a rank | {' | '.join(columns)} |")
    for tokens, layers in ratios.items():
        print(f"| {tokens} | {' | '.join(f'{ratio:.3f}' for ratio in np.mean(layers, 0))} |")


if __name__ == "__main__":
    main()
