"""Each way to spread a model over ranks, and each format, against Transformers."""

import pytest
import torch

from tests.engines.models import (
    LONG,
    PLACEMENT,
    SHORT,
    assert_like_transformers,
    assert_one_step_a_pass,
    checkpoint,
    placement_variables,
    quantize_experts,
    remote,
)
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import read_tensors, write_tensors

ON, MORI = {"RTP_LLM_MORI": "1"}, {"USE_MORI_EP": "1"}
COLLECTIVES = ON | {"RTP_LLM_MORI_ROUTER": "torch_distributed"}
TP, EP = {"tp_size": 2}, {"tp_size": 2, "ep_size": 2}
SENT, DP = {"moe_a2a_backend": "mori"}, {"attn_dp_size": 2}
LAYOUTS = {
    "one rank": ("glm4_moe", ON | {"SCALE_AS_ON_NVIDIA": "1"}, {}, "local"),
    "sharded experts": ("glm4_moe", ON, TP, "local"),
    "fused shared experts": ("glm4_moe", ON, EP | {"enforce_shared_experts_fusion": True}, "local"),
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
    return ranks


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_answers_like_transformers(tmp_path, layout):
    family, *run = LAYOUTS[layout]
    serve(checkpoint(tmp_path, family), tmp_path, *run)


def test_partial_sums_follow_a_placement(tmp_path):
    ranks = serve(checkpoint(tmp_path, "glm4_moe"), tmp_path, ON | placement_variables(tmp_path), EP, "local")
    assert [seen.slots for seen in ranks] == [PLACEMENT] * 2


@pytest.mark.parametrize("layout", ["fp8_block", "quark_fp8_channel", "quark_fp8_static", "quark_mxfp4", "int4"])
def test_each_format_answers_like_transformers(tmp_path, layout):
    plain = checkpoint(tmp_path / "plain", "qwen3_moe", torch.bfloat16, hidden_size=128, moe_intermediate_size=128)
    serve(quantize_experts(plain, tmp_path / "packed", layout), plain, ON, {}, "local", exact=False)


def test_gpt_oss_answers_like_transformers(tmp_path):
    sizes = {"intermediate_size": 96, "sliding_window": 64}
    plain = checkpoint(tmp_path / "plain", "gpt_oss", torch.bfloat16, **sizes)
    tensors = read_tensors(plain)  # SGLang's attention for any CPU has no sinks
    write_tensors(plain, {name: it - 100 if name.endswith("sinks") else it for name, it in tensors.items()})
    serve(quantize_experts(plain, tmp_path / "packed", "gpt_oss_mxfp4"), plain, ON, {}, "local", exact=False)
