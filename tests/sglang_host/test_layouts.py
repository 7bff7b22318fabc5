import pytest
import torch

from tests.engines.models import (
    LONG,
    SHORT,
    assert_like_transformers,
    assert_one_step_a_pass,
    checkpoint,
    quantize_experts,
    remote,
)
from tests.ranks import run_ranks

ON, MORI = {"RTP_LLM_MORI": "1"}, {"USE_MORI_EP": "1"}
COLLECTIVES = ON | {"RTP_LLM_MORI_ROUTER": "torch_distributed"}
TP, EP = {"tp_size": 2}, {"tp_size": 2, "ep_size": 2}
SENT, DP = {"moe_a2a_backend": "mori"}, {"attn_dp_size": 2}
LAYOUTS = {
    "one rank": ("glm4_moe", ON, {}, "local"),
    "sharded experts": ("glm4_moe", ON, TP, "local"),
    "partial sums": ("glm4_moe", ON, EP, "local"),
    "slices over MoRI": ("glm4_moe", MORI, EP, "mori_intranode"),
    "scattered tokens": ("glm4_moe", COLLECTIVES, EP | SENT, "torch_distributed"),
    "data parallel over MoRI": ("qwen3_moe", MORI, EP | SENT | DP, "mori_intranode"),
    "both": ("qwen3_moe", COLLECTIVES, {"tp_size": 4, "ep_size": 4} | SENT | DP, "torch_distributed"),
}


def serve(folder, reference, variables, settings, router, exact=True):
    settings = {"dtype": "float32" if exact else "bfloat16"} | settings
    batches = [[LONG, SHORT], [SHORT]]  # the second leaves a data-parallel rank idle
    run = ("tests.sglang_host.engine:serve", folder, variables, settings, batches)
    ((answers, ranks),) = run_ranks(1, remote, *run, deadline_s=280)
    assert_like_transformers(reference, [LONG, SHORT, SHORT], answers, exact)
    for seen in ranks:
        assert_one_step_a_pass(seen, router)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_answers_like_transformers(tmp_path, layout):
    family, *run = LAYOUTS[layout]
    serve(checkpoint(tmp_path, family), tmp_path, *run)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", "fp8_block"), ("qwen3_moe", "quark_fp8_channel"), ("gpt_oss", "gpt_oss_mxfp4")],
)
def test_each_format_answers_like_transformers(tmp_path, family, layout):
    sizes = {"intermediate_size": 96} if family == "gpt_oss" else {"hidden_size": 128, "moe_intermediate_size": 128}
    plain = checkpoint(tmp_path / "plain", family, torch.bfloat16, **sizes)
    serve(quantize_experts(plain, tmp_path / "packed", layout), plain, ON, {}, "local", exact=False)
