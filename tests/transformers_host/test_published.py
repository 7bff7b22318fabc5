"""Small models of the families that people serve, each laid out as its publisher's quantised checkpoint is."""

import json
import re

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.hosts.transformers.description import Experts
from tests.reference import E2M1
from tests.transformers_host.checkpoints import assert_same_logits, edit_config, randomize, small_config
from tests.transformers_host.quantized import BLOCK_FP8, LAYOUTS, LINEAR, STACKS, quantized_copy, random_fp8
from tests.transformers_host.sweep import SIZES, auto_class, families, shrunk
from tests.transformers_host.test_families import llama4_checkpoint
from tests.transformers_host.test_quant_config import INT4, compressed

EXPERTS = re.compile(r"\.experts\.\d+\.\w+\.weight$")
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def int4(name, shape):
    codes, scale = torch.randint(16, shape), torch.rand(shape[0], shape[1] // 32).bfloat16() / 16
    packed = (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()
    stored = {f"{name}_packed": packed, f"{name}_scale": scale, f"{name}_shape": torch.tensor(shape)}
    return stored, (codes - 8) * scale.float().repeat_interleave(32, 1)


def nvfp4(name, shape, scale_name="{}_scale"):
    codes, overall = torch.randint(16, shape), (torch.rand(()) + 1) / 4000
    scale = (torch.rand(*shape[:-1], shape[-1] // 16) * 400).to(torch.float8_e4m3fn)
    stored = {name: (codes[..., ::2] | codes[..., 1::2] << 4).byte(), scale_name.format(name): scale}
    values = torch.tensor(E2M1)[codes] * scale.float().repeat_interleave(16, -1) * overall
    return stored | {scale_name.format(name) + "_2": overall}, values


def transposed_nvfp4_stack(name, shape):
    stored, values = nvfp4(name, (shape[0], shape[2], shape[1]), "{}_weight_scale")
    return {key: part.mT if part.dim() else part for key, part in stored.items()}, values.mT


def fp8_stack(name, shape):
    codes, scale, values = map(
        torch.stack, zip(*(random_fp8(shape[1:], "per_block") for _ in range(shape[0])), strict=True)
    )
    return {name: codes, f"{name}_scale_inv": scale}, values


def kimi_checkpoint(folder):
    text = small_config("deepseek_v3").to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"projection_hidden_size": 16, "tie_word_embeddings": False}
    config = AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision, **sizes)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    edit_config(folder, text_config=json.loads(config.text_config.to_json_string()) | {"model_type": "kimi_k2"})


BLOCKS, BY_TENSOR = LAYOUTS["fp8_block"][2], LAYOUTS["quark_fp8_static"][2]
PUBLISHED = [
    ("kimi_k25", "int4", (compressed(("Linear", INT4)), EXPERTS, int4)),
    ("kimi_k25", "nvfp4", (NVFP4, EXPERTS, nvfp4)),
    ("minimax_m2", "fp8_block", (BLOCK_FP8 | {"fmt": "float8_e4m3fn"}, LINEAR, BLOCKS)),
    ("glm_moe_dsa", "fp8_block", (BLOCK_FP8, LINEAR, BLOCKS)),
    ("nemotron_h", "nvfp4", (NVFP4, LINEAR, nvfp4)),
    ("nemotron_h", "fp8_channel", (NVFP4 | {"quant_algo": "FP8"}, LINEAR, BY_TENSOR)),
    ("deepseek_v4", "nvfp4", (BLOCK_FP8 | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"}, EXPERTS, nvfp4)),
    ("step3p7", "fp8_block", (BLOCK_FP8, re.compile(r"\.moe\.\w+_proj\.weight$"), fp8_stack)),
    ("llama4", "nvfp4", (NVFP4, STACKS, transposed_nvfp4_stack)),
]


@pytest.mark.parametrize(("family", "format", "layout"), PUBLISHED, ids=[f"{it[0]} {it[1]}" for it in PUBLISHED])
@torch.no_grad()
def test_it_gives_the_logits_of_the_values_that_it_stands_for(tmp_path, monkeypatch, family, format, layout):
    plain, auto = tmp_path / "plain", AutoModelForImageTextToText if family == "llama4" else auto_class(family)
    if family == "llama4":
        llama4_checkpoint(plain)
    elif family == "kimi_k25":
        kimi_checkpoint(plain)
    elif family in families():
        for name in ("moe_intermediate_size", "intermediate_size"):
            monkeypatch.setitem(SIZES, name, 32)
        randomize(auto.from_config(CONFIG_MAPPING[family](**shrunk(CONFIG_MAPPING[family]())))).save_pretrained(plain)
    else:
        pytest.skip("this Transformers lacks it")
    packed = quantized_copy(plain, tmp_path / "packed", layout)
    model = from_pretrained(packed, device="cpu")
    assert (
        {layer.case.format.name for layer in model.moe_factory.layers} == {Experts.of(packed).format.name} == {format}
    )
    assert_same_logits(model, auto.from_pretrained(plain, experts_implementation="eager"))
