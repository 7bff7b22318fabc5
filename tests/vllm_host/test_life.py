"""The plugin in vLLM from start to stop: off, compiled, refusing, and behind the real server."""

import sys

import pytest
import torch

from tests.engines.models import LONG, assert_like_transformers, checkpoint, placement_variables, remote
from tests.engines.servers import server
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import edit_config
from tests.transformers_host.granite import GRANITE

ON = {"RTP_LLM_MORI": "1"}


def on_ranks(size, function, *args):
    return run_ranks(size, remote, f"tests.vllm_host.engine:{function}", *args, deadline_s=280)[0]


def test_without_a_variable_vllm_is_untouched(tmp_path):
    imported, factors = on_ranks(1, "untouched", checkpoint(tmp_path, "qwen3_moe"))
    assert {name.removeprefix("rtp_llm_mori.hosts.") for name in imported} <= {"vllm", "common", "common.switch"}
    assert not any(name.startswith("RTP_LLM_MORI") for name in factors)


def test_it_compiles_keys_the_cache_and_replays_inside_a_step(tmp_path):
    answers, graphs, plans, factors = on_ranks(1, "compiled_and_replayed", checkpoint(tmp_path, "glm4_moe"))
    assert_like_transformers(tmp_path, [LONG], answers)
    assert graphs > 0
    assert [plan.tokens_per_rank for plan in plans] == [4]
    assert (factors["RTP_LLM_MORI"], factors["RTP_LLM_MORI_MAX_TOKENS_PER_RANK"]) == ("1", "8")


def test_every_bad_setting_is_named_before_weights_are_read(tmp_path):
    settings = {
        "tensor_parallel_size": 2,
        "enable_lora": True,
        "cpu_offload_gb": 1,
        "load_format": "sharded_state",
        "moe_backend": "triton",
        "expert_placement_strategy": "round_robin",
    }
    message = on_ranks(2, "refusal", checkpoint(tmp_path, "qwen3_moe"), {"USE_MORI_EP": "1"}, settings)
    assert [line.split()[0] for line in message.splitlines()[1:]] == [
        "--enable-lora",
        "--cpu-offload-gb",
        "--load-format",
        "--moe-backend",
        "--expert-placement-strategy",
        "USE_MORI_EP",
    ]


def test_a_placement_that_does_not_fit_is_refused_before_weights_are_read(tmp_path):
    settings = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    folder = checkpoint(tmp_path, "qwen3_moe", num_experts=6)
    assert "placement.txt" in on_ranks(2, "refusal", folder, ON | placement_variables(folder), settings)


def test_a_format_that_the_layer_lacks_is_refused_before_weights_are_read(tmp_path):
    folder = checkpoint(tmp_path, "qwen3_moe", torch.bfloat16, hidden_size=128, moe_intermediate_size=128)
    dense = [f"model.layers.{n}.{it}" for n in (0, 1) for it in ("mlp.gate", *(f"self_attn.{x}_proj" for x in "qkvo"))]
    fp8 = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [64, 64],
        "ignored_layers": dense,
    }
    edit_config(folder, quantization_config=fp8)
    assert "blocks other than 128 x 128" in on_ranks(1, "refusal", folder, ON, {})


def test_a_private_name_that_has_moved_stops_the_engine(tmp_path):
    missing = ("vllm.model_executor.model_loader.utils", "process_weights_after_loading")
    message = on_ranks(1, "refusal", checkpoint(tmp_path, "qwen3_moe"), ON, {}, missing)
    assert f"could not attach: it relies on {'.'.join(missing)}" in message


@pytest.mark.timeout(600)
def test_granite_answers_through_the_command(tmp_path):
    flags = "--enforce-eager --max-model-len 64 --max-num-seqs 1 --kv-cache-memory-bytes 16777216".split()  # noqa: SIM905
    flags += ['--compilation-config={"custom_ops":["none"]}', '--kernel-config={"enable_jit_warmup":false}']
    command = [sys.executable, "-m", "rtp_llm_mori", "vllm", GRANITE, "--executor", "torch", *flags]
    with server(command, tmp_path / "log") as client:
        reply = client.completions.create(model=GRANITE, prompt="The capital of France is", max_tokens=4, temperature=0)
    assert "Paris" in reply.choices[0].text
    assert "bf16 experts on 1 x cpu" in (tmp_path / "log").read_text()
