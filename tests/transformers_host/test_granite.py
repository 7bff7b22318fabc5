"""A published model, downloaded from the Hub."""

import pytest
import torch

from tests.transformers_host.checkpoints import stock_model
from tests.transformers_host.granite import GRANITE, distance, encode, greedy, logits, sharded

LAYER_BYTES = 32 * 3 * 512 * 1024 * 4


@pytest.mark.timeout(900)
def test_granite_on_two_ranks_is_stock_granite_in_half_the_memory():
    """In float32, because in bfloat16 rounding changes the routing, and stock differs from itself by 0.4."""
    stock = stock_model(GRANITE, dtype=torch.float32)
    texts = [greedy(stock, prompt, 4) for prompt in encode(["Why is the sky blue?"])]
    expected = [logits(stock, text) for text in texts]
    del stock
    found, answers, memory = sharded(2, texts, 4, dtype=torch.float32, max_tokens_per_rank=7)
    assert distance(found, expected) < 1e-3
    assert torch.equal(answers[0], texts[0])
    assert memory == (24 * LAYER_BYTES // 2,) * 2
