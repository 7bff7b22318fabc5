"""Each way to spread a model over ranks, and each format, against Transformers."""

import pytest
import torch

from tests.engines.models import (
    LAYERS,
    LONG,
    PLACEMENT,
    SHORT,
    Request,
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
EP = {"enable_expert_parallel": True}
TP, DP = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
ALIKE, UNEVEN, IDLE = [[LONG, SHORT]], [[LONG], [SHORT]], [[], [LONG, SHORT]]
LAYOUTS = {
    "sharded experts": ("glm4_moe", ON, TP, ALIKE, "local"),
    "partial sums": ("glm4_moe", ON, TP | EP, ALIKE, "local"),
    "slices over MoRI": ("glm4_moe", MORI, TP | EP, ALIKE, "mori_intranode"),
    "data parallel over MoRI": ("qwen3_moe", MORI, DP | EP, UNEVEN, "mori_intranode"),
    "sequence parallel": ("qwen3_moe", ON, DP | TP | EP, UNEVEN, "torch_distributed"),
    "both, unsliced": ("glm4_moe", ON, DP | TP | EP, UNEVEN, "torch_distributed"),
}


def serve(folder, reference, variables, settings, requests, exact=True):
    """What each rank saw of the plugin."""
    tp_size = settings.get("tensor_parallel_size", 1)
    settings = {"dtype": "float32" if exact else "bfloat16"} | settings
    run = ("tests.vllm_host.engine:serve", folder, variables, settings, requests)
    results = run_ranks(tp_size * len(requests), remote, *run, deadline_s=280)
    for rank, (answers, seen) in enumerate(results):
        assert_like_transformers(reference, requests[rank // tp_size], answers, exact)
        assert seen.plans == results[0][1].plans
    return [seen for _, seen in results]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_answers_like_transformers(tmp_path, layout):
    family, *run, router = LAYOUTS[layout]
    folder = checkpoint(tmp_path, family, **{"num_experts": 7} if family == "qwen3_moe" else {})
    for seen in serve(folder, folder, *run):
        assert_one_step_a_pass(seen, router)


def test_experts_start_as_placed_and_neither_warm_up_nor_an_idle_rank_adds_load(tmp_path):
    folder = checkpoint(tmp_path, "qwen3_moe")
    variables = ON | placement_variables(tmp_path)
    idle, busy = serve(folder, folder, variables, DP | EP | {"kernel_config": {"enable_jit_warmup": True}}, IDLE)
    assert_one_step_a_pass(idle, "torch_distributed")
    assert idle.slots == busy.slots == PLACEMENT
    tokens = sum(len(request.prompt) + request.count - 1 for request in IDLE[1])
    assert (idle.load, busy.load) == (0, tokens * LAYERS * 2)


def test_experts_move_while_it_serves(tmp_path):
    folder = checkpoint(tmp_path, "glm4_moe")
    tensors = read_tensors(folder)
    for name in filter(lambda name: name.endswith("correction_bias"), tensors):
        tensors[name][:4] = 10  # every token goes to rank 0
    write_tensors(folder, tensors)
    variables = ON | {"RTP_LLM_MORI_REBALANCE_STEPS": "1"}
    requests = [[Request(list(range(first, first + 60)), 2) for first in range(0, 256, 16)]]
    first, second = serve(folder, folder, variables, TP | EP, requests)
    assert first.slots == second.slots != [list(range(8))] * LAYERS


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("qwen3_moe", "fp8_block", {}),
        ("qwen3_moe", "quark_fp8_channel", {}),
        ("qwen3_moe", "quark_fp8_static", {}),
        ("qwen3_moe", "quark_mxfp4", {}),
        ("qwen3_moe", "int4_zp", {}),
        ("qwen3_moe", "nvfp4", {}),
        ("qwen3_moe", "modelopt_nvfp4", {}),
        ("gpt_oss", "gpt_oss_mxfp4", TP),  # three blocks a row over two ranks, so one is padded
    ],
)
def test_each_format_answers_like_transformers(tmp_path, family, layout, settings):
    sizes = {"intermediate_size": 96} if family == "gpt_oss" else {"hidden_size": 128, "moe_intermediate_size": 128}
    plain = checkpoint(tmp_path / "plain", family, torch.bfloat16, **sizes)
    packed = quantize_experts(plain, tmp_path / "packed", layout)
    for seen in serve(packed, plain, ON, settings, [[LONG]], exact=False):
        assert_one_step_a_pass(seen, "local")


def test_float16_ranks_return_finished_slices(tmp_path):
    folder = checkpoint(tmp_path, "qwen3_moe", torch.float16)
    for seen in serve(folder, folder, ON, TP | EP | {"dtype": "float16"}, [[LONG]], exact=False):
        assert_one_step_a_pass(seen, "torch_distributed")


def test_a_draft_model_gets_layers_of_its_own(tmp_path):
    folder, draft = (
        checkpoint(tmp_path / "main", "qwen3_moe"),
        checkpoint(tmp_path / "draft", "qwen3_moe", num_experts=4),
    )
    speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    serve(folder, folder, ON, {"speculative_config": speculation}, [[LONG]])
