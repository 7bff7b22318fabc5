"""`TopK` against Transformers' own gates, which it recognises by running them."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from rtp_llm_mori import TopK

GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
# A model's gate, its config, and the scoring, renormalize, scale, groups, kept_groups and group_best that it has.
FAMILIES = [
    ("deepseek_v3.DeepseekV3TopkRouter", GROUPED, ("sigmoid", True, 2.5, 4, 2, 2)),
    ("deepseek_v3.DeepseekV3TopkRouter", {"routed_scaling_factor": 2.827}, ("sigmoid", True, 2.827, 1, 1, 1)),  # Kimi
    ("glm4_moe.Glm4MoeTopkRouter", GROUPED | {"norm_topk_prob": False}, ("sigmoid", False, 2.5, 4, 2, 2)),
    ("deepseek_v2.DeepseekV2TopkRouter", GROUPED, ("softmax", False, 2.5, 4, 2, 1)),
    ("deepseek_v2.DeepseekV2TopkRouter", GROUPED | {"topk_method": "greedy"}, ("softmax", False, 2.5, 1, 1, 1)),
    ("deepseek_v4.DeepseekV4TopKRouter", GROUPED, ("sqrt_softplus", True, 2.5, 1, 1, 1)),
    ("qwen3_moe.Qwen3MoeTopKRouter", GROUPED, ("softmax", True, 1, 1, 1, 1)),
    ("qwen3_moe.Qwen3MoeTopKRouter", {"norm_topk_prob": False}, ("softmax", False, 1, 1, 1, 1)),
    ("gpt_oss.GptOssTopKRouter", {}, ("softmax", True, 1, 1, 1, 1)),
]
CONFIG = {"hidden_size": 24, "num_experts": 32, "num_local_experts": 32, "n_routed_experts": 32}
CONFIG |= {"num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "norm_topk_prob": True}
CONFIG |= {"topk_method": "group_limited_greedy", "scoring_func": "sqrtsoftplus"}


def transformers_gate(path, fields, dtype):
    family, name = path.split(".")
    config = SimpleNamespace(**CONFIG | fields)
    gate = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config).to(dtype)
    torch.manual_seed(0)
    for tensor in gate.requires_grad_(False).state_dict().values():
        tensor.normal_(0, 0.2)
    hints = {"groups": config.n_group, "kept_groups": config.topk_group, "scale": config.routed_scaling_factor}
    return gate, hints | {"bias": getattr(gate, "e_score_correction_bias", None)}


@pytest.mark.parametrize(("path", "fields", "rule"), FAMILIES)
def test_each_familys_gate_is_recognised_and_gets_the_same_experts_and_weights(path, fields, rule):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        gate, hints = transformers_gate(path, fields, dtype)
        ours = TopK.recognize(gate, 24, dtype, "cpu", **hints)
        assert ours.rule == (32, 4, *rule) and (ours.bias is None) == (hints["bias"] is None)
    logits, weights, ids = gate(torch.randn(500, 24))
    our_weights, our_ids = ours(logits)
    assert torch.equal(our_ids.sort().values, ids.sort().values.int())
    torch.testing.assert_close(our_weights.gather(1, our_ids.argsort()), weights.gather(1, ids.argsort()))


def top(scores, k=2):
    return scores.topk(k)


STRANGERS = {
    "a temperature": lambda x: (x, *top((x / 1.1).softmax(1))),
    "a cap on logits": lambda x: (x, *top(x.clamp(max=10).softmax(1))),
    "a scale that nobody named": lambda x: (x, *top(1.05 * x.softmax(1))),
    "a bias that nobody named": lambda x: (x, x.sigmoid().gather(1, ids := top(x + torch.arange(16) / 99)[1]), ids),
    "a shared expert's column": lambda x: (x, *top(torch.cat([x.sigmoid(), x[:, :1] * 0 + 1], 1))),
    "dense weights": lambda x: (x, x.softmax(1), top(x)[1]),
    "weights that are not loaded": lambda x: (x * 0, *top((x * 0).softmax(1))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", STRANGERS)
def test_any_other_gate_is_not_recognised(name, dtype):
    assert TopK.recognize(lambda x: (x, *top(x.float().softmax(1))), 16, dtype, "cpu")
    assert TopK.recognize(STRANGERS[name], 16, dtype, "cpu") is None


def test_nan_harms_no_other_token_and_gives_no_id_out_of_range():
    gate = TopK(16, 4, scoring="sigmoid", bias=torch.rand(16), groups=4, kept_groups=2, renormalize=True)
    logits = torch.randn(4, 16)
    clean = gate(logits)
    logits[0], logits[1, 3] = torch.nan, torch.nan
    weights, ids = gate(logits)
    assert torch.equal(weights[2:], clean[0][2:]) and torch.equal(ids[2:], clean[1][2:])
    assert weights[:2].isnan().all() and all(len(set(row) & set(range(16))) == 4 for row in ids.tolist())
    assert [part.shape for part in gate(logits[:0])] == [(0, 4)] * 2


def test_it_compiles_whole_follows_the_hosts_bias_and_does_not_round_it():
    bias, logits = torch.zeros(16), torch.randn(5, 16)
    gate = TopK(16, 2, scoring="sigmoid", bias=bias, scale=2).bfloat16()
    compiled = torch.compile(gate, fullgraph=True, backend="aot_eager")
    bias[7] = 9
    torch.testing.assert_close(compiled(logits), gate(logits))
    assert gate(logits)[1][:, 0].eq(7).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"moe_k": 0}, "moe_k is 0"),
        ({"expert_num": 2**20}, "expert_num is 1048576"),
        ({"groups": 3}, "must divide expert_num"),
        ({"groups": 8, "kept_groups": 1}, "moe_k is 4.*from 1 to 2"),
        ({"groups": 2, "kept_groups": 3}, "kept_groups is 3"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"renormalize": "false"}, "renormalize is 'false'"),
        ({"bias": torch.zeros(15)}, r"bias is torch.float32 \[15\]"),
    ],
)
def test_impossible_settings_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        TopK(**{"expert_num": 16, "moe_k": 4} | options)


@pytest.mark.parametrize("logits", [torch.zeros(2, 15), torch.zeros(16), torch.zeros(2, 16).long(), [[0.0] * 16]])
def test_bad_logits_are_named(logits):
    with pytest.raises(ValueError, match=r"logits is .*\[tokens, 16\]"):
        TopK(16, 4)(logits)
