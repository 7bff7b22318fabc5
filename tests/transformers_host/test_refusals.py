"""Whatever is wrong with a model's files or the options is named, and ordinary differences in the files are not."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig

from rtp_llm_mori import from_pretrained
from tests.transformers_host.checkpoints import (
    assert_same_logits,
    edit_config,
    read_tensors,
    small_checkpoint,
    stock_model,
    write_tensors,
)

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def folder(tmp_path):
    return small_checkpoint(tmp_path, "qwen3_moe")


def test_importing_the_package_leaves_transformers_alone():
    code = "import sys, rtp_llm_mori.cli.main; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens_per_rank": 0}, "max_tokens_per_rank is 0"),
        ({"use_mori": True}, "use_mori"),
        ({"use_mori_ep": True}, "MoRI"),
        ({"executor": "trition"}, "executor is 'trition'"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"quantize": "int4"}, "quantize is 'int4'"),
        ({"moe_k": 3}, "moe_k is 3 and the model's is 2"),
    ],
)
def test_a_bad_option_is_named_before_any_weight_is_read(folder, options, message):
    (folder / "model.safetensors").unlink()
    with pytest.raises((ValueError, TypeError, ImportError), match=message):
        from_pretrained(folder, **{"device": "cpu"} | options)


def test_keywords_beat_the_environment_and_that_beats_the_default(folder, monkeypatch):
    monkeypatch.setenv("RTP_LLM_MORI_MAX_TOKENS_PER_RANK", "5")
    monkeypatch.setenv("RTP_LLM_MORI_TIMEOUT_S", "9")
    config = from_pretrained(folder, device="cpu", timeout_s=7).moe_factory.config
    assert (config.max_tokens_per_rank, config.timeout_s) == (5, 7)


def test_a_path_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        from_pretrained(tmp_path)
    LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        from_pretrained(tmp_path / "config.json")
    with pytest.raises(ValueError, match="LlamaForCausalLM, which is dense"):
        from_pretrained(tmp_path)


def test_a_missing_or_truncated_shard_is_named(tmp_path):
    shard = sorted(small_checkpoint(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    for size in (shard.stat().st_size - 1, 20, 0):
        shard.write_bytes(shard.read_bytes()[:size])
        with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
            from_pretrained(tmp_path, device="cpu")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {shard.name}"):
        from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("model.layers.0.self_attn.extra.weight", (4, 4), "no use for {}"),
        ("model.layers.0.self_attn.q_proj.weight_scale", (1,), "no use for {}"),
        (f"{EXPERTS}.8.up_proj.weight", (32, 64), "no use for {}"),
        (f"{EXPERTS}.3.up_proj.bias", (32,), "no use for {}"),
        (f"{EXPERTS}.3.up_proj.weight_scale", (32,), "no use for .*experts"),
        (f"{EXPERTS}.down_proj", (8, 64, 32), "no use for .*0.down_proj"),
        (f"{EXPERTS}.7.up_proj.weight", None, f"no up tensor for {EXPERTS}, experts 7"),
        (f"{EXPERTS}.7.up_proj.weight", (1, 64), "{} must be"),
        ("model.norm.weight", None, "lacks {}"),
        ("model.norm.weight", (3,), "{} has shape"),
    ],
)
def test_an_unused_missing_or_misshapen_tensor_is_named(folder, name, shape, message):
    tensors = {other: tensor for other, tensor in read_tensors(folder).items() if other != name}
    write_tensors(folder, tensors | ({name: torch.ones(shape)} if shape else {}))
    with pytest.raises(ValueError, match=message.format(name)):
        from_pretrained(folder, device="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "mish"}, "uses MishActivation, is not supported"),
        ({"hidden_act": "SILU"}, r"config\.json: hidden_act is 'SILU'"),
        ({"model_type": "new_moe", "architectures": ["NewMoeForCausalLM"]}, "model_type 'new_moe'"),
        ({"hidden_size": "wide"}, r"config\.json.*hidden_size"),
        ({"num_local_experts": 4}, "input_linear.*says 4 experts"),
        ({"intermediate_size": 16}, r"layers\.0.*intermediate_size 16"),
        ({"num_hidden_layers": 1}, r"no use for model\.layers\.1"),
    ],
)
def test_a_config_that_is_wrong_or_unsupported_is_named(tmp_path, changes, message):
    edit_config(small_checkpoint(tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows_load(folder, encoding):
    stock = stock_model(folder)
    edit_config(folder, dtype=None, torch_dtype="FLOAT32", note="模型", auto_map={"AutoModelForCausalLM": "own.Model"})
    for file in (folder / "config.json", folder / "generation_config.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False)
        file.write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert_same_logits(from_pretrained(folder, device="cpu"), stock)


def test_broken_json_is_named_with_its_line(folder):
    (folder / "config.json").write_text('{\n"model_type": "qwen3_moe",\n}')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON.*line \d"):
        from_pretrained(folder)


def test_a_loaded_model_cannot_be_saved_or_converted_without_its_experts(folder):
    model = from_pretrained(folder, device="cpu").to("cpu")
    with pytest.raises(RuntimeError, match="cannot be saved"):
        model.save_pretrained(folder / "copy")
    with pytest.raises(RuntimeError, match="when loading"):
        model.half()
