"""What counting and mapping add to a captured call, on one GPU, for one of 8 ranks of a DeepSeek-V3 layer."""

from functools import partial

import numpy as np
import torch
from balance import expert_map
from triton.testing import do_bench

from rtp_llm_mori import ExpertWeights, MoeConfig, Rows, build_executor
from rtp_llm_mori.balancing.planner import Topology, plan
from rtp_llm_mori.balancing.replicas import Replicas
from rtp_llm_mori.balancing.sampling import draw_ids
from rtp_llm_mori.spec.plan import make_plan
from rtp_llm_mori.utils.intmath import cdiv

EXPERTS, MOE_K, RANKS, CALLS = 256, 8, 8, 50
WIDTH = 256  # narrow experts, so that their own noise does not hide a microsecond


def microseconds(*calls):
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls * CALLS:
            call()
    return do_bench(graph.replay, warmup=5, rep=30, return_mode="median") * 1e3 / CALLS


def main():
    device = torch.device("cuda", 0)
    load = np.random.default_rng(0).lognormal(size=EXPERTS)
    maps = [expert_map(Replicas(plan(load, Topology(EXPERTS, n, (RANKS,))), RANKS), MOE_K, device) for n in (0, 8, 32)]
    config = MoeConfig(hidden_size=WIDTH, intermediate_size=WIDTH, expert_num=EXPERTS, moe_k=MOE_K)
    matrices = [torch.randn(EXPERTS // RANKS, n * WIDTH, WIDTH, device=device).bfloat16() for n in (2, 1)]
    executor, counting = (build_executor(config, ExpertWeights(*matrices), ep_size=RANKS) for _ in range(2))
    counting.count_into(maps[0].counts[: EXPERTS // RANKS], maps[0].real_rows.tensor)
    print(
        "| tokens | experts alone | added by counting in the sort | by the map's own launch | with 8 spares | with 32 |"
    )
    for tokens in (1, 16, 128, 1024, 4096):
        ids = torch.from_numpy(draw_ids(load, tokens, MOE_K)).int().to(device)
        rows = Rows(torch.randn(tokens, WIDTH, device=device).bfloat16(), torch.rand(ids.shape, device=device), ids)
        step, out = make_plan((tokens,) * RANKS, 4096), torch.empty_like(rows.x)
        experts, counted = (partial(each.run, rows, out, cdiv(ids.numel(), RANKS)) for each in (executor, counting))
        before = [partial(each, step, rows.weights, ids) for each in maps]
        alone = microseconds(experts)
        added = (f"{microseconds(*calls) - alone:.2f}" for calls in [(counted,), *((call, experts) for call in before)])
        print(f"| {tokens} | {alone:.2f} | {' | '.join(added)} |", flush=True)


if __name__ == "__main__":
    main()
