"""A published model, downloaded from the Hub, whose experts move while it generates."""

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.balancing.replicas import imbalance
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import stock_model
from tests.transformers_host.granite import GRANITE, QUESTIONS, encode, logits

NEW_TOKENS = 10


def generating(prompts):
    model = from_pretrained(GRANITE, device="cpu", dtype=torch.float32, rebalance_steps=1)
    with model.moe_factory as factory:
        text = model.generate(prompts[dist.get_rank()], do_sample=False, max_new_tokens=NEW_TOKENS)
        load = factory.expert_load()
        in_order, moved = load.view(len(load), 4, -1).sum(2).double(), factory.rank_load(load)
        return text, *(imbalance(pairs.numpy()).mean() for pairs in (in_order, moved))


@pytest.mark.timeout(900)
def test_granite_keeps_its_greedy_tokens_while_its_imbalance_falls():
    prompts = encode([*QUESTIONS, "What is 17 times 23?"])
    results = run_ranks(4, generating, prompts, deadline_s=800)
    stock = stock_model(GRANITE, dtype=torch.float32)
    for prompt, (text, _, _) in zip(prompts, results, strict=True):
        start = prompt.shape[1]
        assert torch.equal(logits(stock, text)[start - 1 : -1].argmax(1), text[0, start:])
    _, before, after = results[0]
    print(f"the busiest rank had {before:.3f} times the mean load, and has {after:.3f}")
    assert after - 1 < 0.7 * (before - 1)
