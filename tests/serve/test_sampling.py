import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rtp_llm_mori.serve.messages import Request
from rtp_llm_mori.serve.sampling import sample_tokens

LOGITS = torch.tensor([[0.3, 2.0, -1.0, 1.2, 0.9, -torch.inf]])
DRAWS = 4000


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 0, 1), (0.5, 0, 1), (2.0, 3, 1), (1.0, 4, 0.7)])
def test_draws_follow_the_distribution_of_transformers_own_warpers(temperature, top_k, top_p):
    scores = LOGITS
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 99), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    requests = [Request("", [], 1, temperature, top_p, top_k)] * DRAWS
    shares = sample_tokens(LOGITS.expand(DRAWS, -1), requests, range(DRAWS)).bincount(minlength=6) / DRAWS
    torch.testing.assert_close(shares, scores.softmax(1)[0], atol=0.025, rtol=0)
    assert torch.equal(shares == 0, scores[0].isinf())


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}])
def test_the_narrowest_settings_are_greedy(settings):
    requests = [Request("", [], 1, **{"temperature": 2} | settings)] * 50
    assert sample_tokens(LOGITS.expand(50, -1), requests, range(50)).tolist() == [1] * 50
