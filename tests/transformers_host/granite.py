"""Real Granite beside stock Transformers. `python -m tests.transformers_host.granite` prints the full comparison."""

from itertools import product

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import stock_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "Describe Paris in a sentence.")


def encode(questions):
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    # The default system prompt holds today's date.
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in questions]
    return [tokenizer.apply_chat_template(c, add_generation_prompt=True, return_tensors="pt").input_ids for c in chats]


def greedy(model, prompt, count):
    return model.generate(prompt, do_sample=False, max_new_tokens=count, min_new_tokens=count)


@torch.no_grad()
def logits(model, text):
    return model(text).logits[0].float()


def distance(ours, theirs):
    """Root-mean-square difference over every position of every text."""
    return (torch.cat(ours) - torch.cat(theirs)).square().mean().sqrt().item()


def on_this_rank(texts, count, options):
    """Each text ends in stock's `count` new tokens. Ranks take the texts in turn."""
    quiet_libraries(show_progress=False)
    model = from_pretrained(GRANITE, device="cpu", **options)
    with model.moe_factory as factory:
        memory = sum(part.nbytes for layer in factory.layers for part in layer.buffers())
        results = {}
        for first in range(0, len(texts), dist.get_world_size()):
            if (index := first + dist.get_rank()) < len(texts):
                results[index] = logits(model, texts[index]), greedy(model, texts[index][:, :-count], count)
            else:
                factory.drain()
    return results, memory


def sharded(size, texts, count, **options):
    """Each text's logits, each text's greedy continuation, and the bytes of each rank's experts."""
    results, memory = zip(*run_ranks(size, on_this_rank, texts, count, options, deadline_s=900), strict=True)
    return *zip(*(results[index % size][index] for index in range(len(texts))), strict=True), memory


def main(count=24):
    quiet_libraries(show_progress=False)
    stock, prompts = stock_model(GRANITE, dtype=torch.float32), encode(QUESTIONS)
    texts = [greedy(stock, prompt, count) for prompt in prompts]
    bases = {"float32": ([logits(stock, text) for text in texts], texts)}
    stock = stock_model(GRANITE)
    for name in ("eager", "grouped_mm", "batched_mm"):
        stock.set_experts_implementation(name)
        bases[name] = [logits(stock, text) for text in texts], [greedy(stock, prompt, count) for prompt in prompts]
    del stock

    def show(name, found, answers, memory=()):
        print(name, *(f"{size / 2**20:.0f} MiB" for size in memory))
        for base, (expected, their_answers) in bases.items():
            picks = torch.cat(found).argmax(1) == torch.cat(expected).argmax(1)
            same = [int((a == b)[0, -count:].cumprod(0).sum()) for a, b in zip(answers, their_answers, strict=True)]
            print(
                f"  from {base}: logits {distance(found, expected):.3g}, same best token {picks.sum()} of "
                f"{len(picks)}, greedy tokens before the first difference {same} of {count}",
                flush=True,
            )

    for name, run in bases.items():
        show(name, *run)
    for dtype in ("bfloat16", "float32"):
        for size, chunk_size in product((1, 2, 3), (1, 7, 256)):
            run = sharded(size, texts, count, dtype=dtype, max_tokens_per_rank=chunk_size)
            show(f"{dtype}, {size} ranks, chunks of {chunk_size}", *run)
    show("MXFP4, 2 ranks", *sharded(2, texts, count, quantize="mxfp4"))


if __name__ == "__main__":
    main()
