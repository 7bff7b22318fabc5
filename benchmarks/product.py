"""The whole product on one GPU, in microseconds: the layer, a Transformers model, empty buffers and scratch."""

import argparse
import statistics
import time
from functools import partial

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from triton.testing import do_bench

from rtp_llm_mori import FusedMoeFactory, MoeConfig, Rows, build_executor
from rtp_llm_mori.formats import BF16, FP8_BLOCK, MXFP4
from rtp_llm_mori.hosts.transformers import EXPERTS_IMPLEMENTATION
from rtp_llm_mori.measure.reference import RandomLayer, row_errors

GPU = torch.device("cuda", 0)
FORMATS = (BF16, MXFP4, FP8_BLOCK)
TOKENS = (1, 16, 128, 1024, 4096, 16384)
QWEN3_30B = MoeConfig(hidden_size=2048, intermediate_size=768, expert_num=128, moe_k=8)
DEEPSEEK_V3 = MoeConfig(hidden_size=7168, intermediate_size=2048, expert_num=256, moe_k=8)


def batch(config, tokens):
    scores, ids = torch.randn(tokens, config.expert_num, device=GPU).topk(config.moe_k)
    return torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16, device=GPU), scores.softmax(1), ids


def captured(work):
    """The median replay, from cold caches."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return do_bench(graph.replay, warmup=5, rep=30, return_mode="median") * 1e3


def eager(work, calls=24):
    """For calls made back to back, the host's time for each, and the time for each until the GPU has finished."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        issued = time.perf_counter()
        torch.cuda.synchronize()
        times.append((issued - start, time.perf_counter() - start))
    return [statistics.median(column) * 1e6 / calls for column in zip(*times, strict=True)]


def layer():
    """`moe(...)` inside a step, for one Qwen3-30B-A3B layer on one rank."""
    for format in FORMATS:
        with FusedMoeFactory(QWEN3_30B) as factory:
            moe = factory.create(RandomLayer(QWEN3_30B, format, GPU).weights(factory.local_experts))
            for tokens in TOKENS:
                call = partial(moe, *batch(QWEN3_30B, tokens))
                with factory.step(counts=[tokens]):
                    graph, (host, total) = captured(call), eager(call)
                row = {"format": format.name, "tokens": tokens, "captured": graph, "eager": total, "host": host}
                yield row | {"host, no step": eager(call)[0]}


def model():
    """A random Qwen3-30B-A3B's MoE block, its gate included, beside Transformers' own grouped_mm."""
    blocks = []
    for experts in ("grouped_mm", EXPERTS_IMPLEMENTATION):
        torch.manual_seed(0)
        config = Qwen3MoeConfig(num_hidden_layers=1, vocab_size=1024, norm_topk_prob=True)  # its defaults are 30B's
        with GPU:
            built = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=experts)
        blocks.append(built.eval().model.layers[0].mlp)
    for tokens in TOKENS:
        stock, ours = (partial(block, batch(QWEN3_30B, tokens)[0][None]) for block in blocks)
        if (error := row_errors(blocks[1](*stock.args)[0], stock()[0].float()).max()) > 0.02:
            raise ValueError(f"the two blocks differ by {error:.3g} at {tokens} tokens")
        row = {"tokens": tokens}
        for mode, clock in (("eager", lambda work: eager(work)[1]), ("captured", captured)):
            theirs, mine = clock(stock), clock(ours)
            row |= {f"stock {mode}": theirs, f"ours {mode}": mine, f"{mode} ratio": round(theirs / mine, 2)}
        yield row


def buffers():
    """Rank 0's executor with 16 tokens a rank: in a buffer that fits, and in one for a chunk of 4096."""
    for name, config, ranks in (("Qwen3-30B-A3B", QWEN3_30B, 2), ("DeepSeek-V3", DEEPSEEK_V3, 8)):
        for format in FORMATS:
            weights = RandomLayer(config, format, GPU).weights(range(config.expert_num // ranks))
            executor, live = build_executor(config, weights, ep_size=ranks), 16 * ranks
            parts, count = batch(config, 4096 * ranks), torch.tensor([live], dtype=torch.int32, device=GPU)
            times = []
            for size in (live, 4096 * ranks):
                rows = Rows(*(part[:size] for part in parts), count=count)
                times.append(captured(partial(executor.run, rows, torch.empty_like(rows.x), 16 * config.moe_k)))
            row = {"model": name, "format": format.name, "fits": times[0], "mostly empty": times[1]}
            yield row | {"ratio": round(times[1] / times[0], 2)}


def scratch():
    """Peak MiB beyond the weights, inputs and output, for Qwen3-30B-A3B on one rank with a chunk of 4096."""
    for format in FORMATS:
        with FusedMoeFactory(QWEN3_30B) as factory:
            moe = factory.create(RandomLayer(QWEN3_30B, format, GPU).weights(factory.local_experts))
            row = {"format": format.name, "formula": moe.executor.scratch_bytes(moe.case) / 2**20}
            for tokens in (4096, 40960):
                inputs = batch(QWEN3_30B, tokens)
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated() + inputs[0].nbytes
                moe(*inputs)
                row[f"{tokens} tokens"] = (torch.cuda.max_memory_allocated() - before) / 2**20
            yield row


@torch.no_grad()
def main():
    tables = {table.__name__: table for table in (layer, model, buffers, scratch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    for name in parser.parse_args().tables:
        rows = tabulate(list(tables[name]()), "keys", tablefmt="github", floatfmt=".4g")
        print(f"{torch.cuda.get_device_name()}. {tables[name].__doc__}\n\n{rows}\n", flush=True)


if __name__ == "__main__":
    main()
