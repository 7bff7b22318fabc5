"""A DeepSeek-V3 block from logits to output at decode, in microseconds, on one NVIDIA GPU.

"separate" is our layer between vLLM's top-k and a shared expert of its own, run by our kernels and then added.
"fused" is `TopK` with the shared expert as one more slot. Each is the median replay of a graph of different batches.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from peers.workload import random_matrix
from tabulate import tabulate
from triton.testing import do_bench

from rtp_llm_mori import ExpertWeights, FusedMoeFactory, MoeConfig, Rows, TopK, build_executor
from rtp_llm_mori.layer.topk import route
from rtp_llm_mori.spec.id_map import IdMap

GPU = torch.device("cuda", 0)
EXPERTS, K, HIDDEN, INNER, RANKS = 256, 8, 7168, 2048, 8
CONFIG = MoeConfig(
    hidden_size=HIDDEN, intermediate_size=INNER, expert_num=EXPERTS, moe_k=K, executor="triton", max_tokens_per_rank=16
)
TOKENS, BATCHES, SIGMOID = (1, 4, 16), 8, 1


def random_experts(format, count):
    with GPU:
        gate_up, down = random_matrix(format, count, 2 * INNER, HIDDEN), random_matrix(format, count, HIDDEN, INNER)
    return ExpertWeights(gate_up.values, down.values, gate_up.scale, down.scale)


def deepseek_gates():
    """Ours and vLLM's."""
    bias = torch.randn(EXPERTS, device=GPU) / 100
    ours = TopK(EXPERTS, K, scoring="sigmoid", bias=bias, groups=8, kept_groups=4, renormalize=True, scale=2.5)
    return ours, lambda logits: torch.ops._moe_C.grouped_topk(logits, 8, 4, K, True, 2.5, bias, SIGMOID)


def execute(executor, rows, pairs):
    executor.run(rows, out := torch.empty_like(rows.x), pairs)
    return out


def on_its_own(shared):
    executor = build_executor(CONFIG.replace(expert_num=1, moe_k=1), shared)
    ones = torch.ones(max(TOKENS), 1, device=GPU)
    zeros = torch.zeros_like(ones, dtype=torch.int32)
    return lambda x: execute(executor, Rows(x, ones[: len(x)], zeros[: len(x)]), len(x))


def microseconds(calls):
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return do_bench(graph.replay, warmup=10, rep=60, return_mode="median") * 1e3 / len(calls)


def compare(separate, fused, batches):
    theirs, ours = separate(*batches[0]).float(), fused(*batches[0]).float()
    if not (error := float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())) < 0.05:
        raise ValueError(f"the two differ by {error:.3g} in a row")
    times = [microseconds([partial(each, *batch) for batch in batches]) for each in (separate, fused)]
    return {"separate": times[0], "fused": times[1], "ratio": times[0] / times[1]}


def random_batch(tokens):
    return torch.randn(tokens, HIDDEN, device=GPU).bfloat16(), torch.randn(tokens, EXPERTS, device=GPU)


def whole(format):
    """All 256 experts on the card."""
    (topk, their_topk), routed, shared = deepseek_gates(), random_experts(format, EXPERTS), random_experts(format, 1)
    with FusedMoeFactory(CONFIG) as one, FusedMoeFactory(CONFIG) as other:
        alone, together, their_shared = one.create(routed), other.create(routed, shared=shared), on_its_own(shared)

        def separate(x, logits):
            return alone(x, *their_topk(logits)).add_(their_shared(x))

        for tokens in TOKENS:
            batches = [random_batch(tokens) for _ in range(BATCHES)]
            yield {"tokens": tokens} | compare(separate, partial(together.from_logits, topk=topk), batches)


def one_rank(format):
    """One of 8 ranks, without the exchange: the gate and shared expert for its tokens, 32 experts for everyone's."""
    (topk, their_topk), local = deepseek_gates(), EXPERTS // RANKS
    weights = random_experts(format, local + 1)
    routed, shared = (
        ExpertWeights(**{name: part[span] for name, part in weights.tensors().items()})
        for span in (slice(local), slice(local, None))
    )
    alone, their_shared = build_executor(CONFIG, routed, ep_size=RANKS), on_its_own(shared)
    together = build_executor(CONFIG.replace(expert_num=EXPERTS + RANKS, moe_k=K + 1), weights, ep_size=RANKS)
    ids = torch.arange(EXPERTS, dtype=torch.int32, device=GPU)
    id_map = IdMap(ids + ids // local, torch.zeros_like(ids, dtype=torch.int64), ids.new_full((1,), 2**30))
    shared_slots = ids[:RANKS] * (local + 1) + local
    own_slot = shared_slots[:1]

    def arrived(tokens):
        x, logits = random_batch(RANKS * tokens)
        with_shared = route(topk.rule, topk.bias, logits, id_map, shared_slots.repeat_interleave(tokens))
        return logits[:tokens], Rows(x, *topk(logits)), Rows(x, *with_shared)

    def separate(logits, rows, _):
        their_topk(logits)
        return execute(alone, rows, len(logits) * K)[: len(logits)].add_(their_shared(rows.x[: len(logits)]))

    def fused(logits, _, rows):
        route(topk.rule, topk.bias, logits, id_map, own_slot)
        return execute(together, rows, len(logits) * (K + 1))[: len(logits)]

    for tokens in TOKENS:
        yield {"tokens": tokens} | compare(separate, fused, [arrived(tokens) for _ in range(BATCHES)])


def gate():
    """The gate alone, each call after the last, and the host's time for an eager call."""
    for name, each in zip(("TopK", "vLLM"), deepseek_gates(), strict=True):
        calls = {tokens: [partial(each, random_batch(tokens)[1])] * 64 for tokens in (1, 16, 4096)}
        row = {f"{tokens} tokens": microseconds(batch) for tokens, batch in calls.items()}
        start = time.perf_counter()
        for call in calls[1]:
            call()
        yield {"gate": name, **row, "host": (time.perf_counter() - start) * 1e6 / len(calls[1])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moe_ops", help="vLLM's MoE operators: the moe_ops.so that peers/stage.py writes")
    parser.add_argument("--formats", nargs="+", choices=("fp8", "mxfp4", "bf16"), default=["fp8"])
    args = parser.parse_args()
    torch.ops.load_library(args.moe_ops)
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    with torch.no_grad():
        print(tabulate(gate(), "keys", floatfmt=".2f"), flush=True)
        for format in args.formats:
            for part in (one_rank, whole):
                rows = list(part(format))
                mean = statistics.geometric_mean(row["ratio"] for row in rows)
                print(f"\n{format}: {part.__doc__}\n{tabulate(rows, 'keys', floatfmt='.2f')}")
                print(f"geometric mean {mean:.3f}", flush=True)


if __name__ == "__main__":
    main()
