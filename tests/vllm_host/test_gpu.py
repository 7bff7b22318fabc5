"""Compiled and with graphs, as vLLM runs by default. Several ranks may share a card."""

import pytest
import torch

from tests.engines.models import LAYERS, LONG, SHORT, Request, checkpoint
from tests.vllm_host.test_layouts import DP, EP, ON, TP, serve

DECODING = Request(LONG.prompt, 12)
VARIABLES = ON | {"RTP_LLM_MORI_MAX_TOKENS_PER_RANK": "64", "VLLM_USE_V2_MODEL_RUNNER": "1"}
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 8, 32]}}


@pytest.mark.parametrize(
    ("settings", "requests"),
    [
        pytest.param({}, [[DECODING, SHORT]], id="one", marks=pytest.mark.gpu),
        pytest.param(TP | EP, [[DECODING, SHORT]], id="tp", marks=pytest.mark.gpu(2)),
        # Offline, asynchronous scheduling has ended in a mismatch of vLLM's own data-parallel collectives.
        pytest.param(DP | EP | {"async_scheduling": False}, [[SHORT], [DECODING]], id="dp", marks=pytest.mark.gpu(2)),
    ],
)
def test_replays_answer_like_transformers_inside_steps(tmp_path, settings, requests):
    folder = checkpoint(tmp_path, "qwen3_moe", torch.bfloat16, hidden_size=128, moe_intermediate_size=128)
    for seen in serve(folder, folder, VARIABLES, settings | GRAPHS, requests, exact=False):
        assert len(seen.plans) >= DECODING.count
        assert seen.calls < LAYERS * len(seen.plans) / 2  # a replay calls no layer
