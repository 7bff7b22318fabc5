"""Quantised checkpoints give the logits that stock Transformers gives for the values that they stand for."""

import pytest
import torch
from transformers import FineGrainedFP8Config, Mxfp4Config

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.formats import FP8_BLOCK, FP8_CHANNEL, FP32, MXFP4
from rtp_llm_mori.formats.mxfp8 import quantize_mxfp8
from rtp_llm_mori.hosts.transformers.description import Experts
from tests.transformers_host.checkpoints import (
    assert_same_logits,
    edit_config,
    read_tensors,
    round_experts_to_mxfp4,
    small_checkpoint,
    stock_model,
    write_tensors,
)
from tests.transformers_host.quantized import (
    BLOCK_FP8,
    LINEAR,
    quantized_copy,
    quark,
    quark_fp8,
    random_fp8,
    random_mxfp4,
)

SEVERAL_BLOCKS = {"hidden_size": 160, "moe_intermediate_size": 192, "intermediate_size": 192}


@pytest.mark.parametrize(
    ("family", "layout", "format"),
    [
        ("deepseek_v3", "fp8_block", FP8_BLOCK),
        ("qwen3_moe", "fp8_block", FP8_BLOCK),
        ("qwen3_5_moe_text", "fp8_block", FP8_BLOCK),
        ("deepseek_v3", "quark_fp8_channel", FP8_CHANNEL),
        ("mixtral", "quark_fp8_static", FP8_CHANNEL),
        ("deepseek_v3", "quark_mxfp4", MXFP4),
        ("qwen3_5_moe_text", "quark_mxfp4", MXFP4),
        ("gpt_oss", "gpt_oss_mxfp4", MXFP4),
        ("gpt_oss", "quark_gpt_oss", MXFP4),
    ],
)
def test_experts_stay_packed_and_dense_layers_keep_their_scales(tmp_path, family, layout, format):
    plain = small_checkpoint(tmp_path / "plain", family, **SEVERAL_BLOCKS)
    model = from_pretrained(quantized_copy(plain, tmp_path / "packed", layout), device="cpu")
    assert {layer.case.format for layer in model.moe_factory.layers} == {format}
    assert model.moe_factory.config.fp4_activations == (layout == "quark_mxfp4")
    assert_same_logits(model, stock_model(plain))


@pytest.mark.parametrize(
    ("family", "layout", "expanding"),
    [("qwen3_moe", "fp8_block", FineGrainedFP8Config), ("gpt_oss", "gpt_oss_mxfp4", Mxfp4Config)],
)
def test_stock_reads_the_same_files_alike(tmp_path, family, layout, expanding):
    pytest.importorskip("accelerate")
    plain = small_checkpoint(tmp_path / "plain", family, hidden_size=256, moe_intermediate_size=128)
    packed = quantized_copy(plain, tmp_path / "packed", layout)
    stock = stock_model(packed, dtype=torch.float32, quantization_config=expanding(dequantize=True)).float()
    assert_same_logits(from_pretrained(packed, device="cpu"), stock)


def test_a_layer_that_the_writer_excluded_stays_unquantised(tmp_path):
    plain = small_checkpoint(tmp_path / "plain", "qwen3_moe")
    packed = quantized_copy(plain, tmp_path / "packed", "quark_mxfp4")
    kept = {name: tensor for name, tensor in read_tensors(packed).items() if ".layers.1." in name}
    write_tensors(packed, read_tensors(plain) | kept)
    model = from_pretrained(packed, device="cpu")
    assert [layer.case.format for layer in model.moe_factory.layers] == [FP32, MXFP4]
    assert_same_logits(model, stock_model(plain))


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_quantize_rounds_the_experts_and_nothing_else(tmp_path, family):
    folder = small_checkpoint(tmp_path, family)
    stock = round_experts_to_mxfp4(stock_model(folder))
    assert_same_logits(from_pretrained(folder, device="cpu", quantize="mxfp4"), stock)


def test_another_name_for_a_known_architecture_loads_as_that(tmp_path):
    plain = small_checkpoint(tmp_path / "plain", "deepseek_v3")
    packed = quantized_copy(plain, tmp_path / "packed", "fp8_block")
    edit_config(packed, model_type="kimi_k2", auto_map={"AutoModelForCausalLM": "own.Model"})
    write_tensors(packed, read_tensors(packed) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert_same_logits(from_pretrained(packed, device="cpu"), stock_model(plain))


def test_mxfp4_experts_beside_fp8_with_e8m0_scales_under_names_without_a_prefix(tmp_path):
    def write(name, shape):
        if ".experts." in name:
            codes, scale, values = random_mxfp4(shape)
        elif "o_proj" in name:
            codes, scale = quantize_mxfp8(torch.randn(shape) / 8)
            values = codes.float() * torch.exp2(scale - 127.0).repeat_interleave(32, 1)
        else:
            codes, scale = random_fp8(shape, "per_tensor")[0], torch.tensor([[118]]).byte()
            values = codes.float() / 512
        name = name.removeprefix("model.")
        scale = {name.replace("weight", "scale"): scale.view(torch.float8_e8m0fnu)}
        return {name: codes.view(torch.int8) if ".experts." in name else codes} | scale, values

    plain = small_checkpoint(tmp_path / "plain", "qwen3_moe")
    packed = quantized_copy(plain, tmp_path / "packed", (BLOCK_FP8, LINEAR, write))
    edit_config(packed, expert_dtype="fp4")
    assert (Experts.of(packed).format, Experts.of(packed).fields["fp8_activations"]) == (MXFP4, True)
    assert from_pretrained(packed, device="cpu").moe_factory.config.fp8_activations
    assert not from_pretrained(packed, device="cpu", fp8_activations=False).moe_factory.config.fp8_activations
    assert_same_logits(from_pretrained(packed, device="cpu"), stock_model(plain))


def test_fp8_weights_for_unquantised_activations_are_refused_on_a_gpu_only(tmp_path, monkeypatch):
    plain = small_checkpoint(tmp_path / "plain", "mixtral")
    packed = quantized_copy(plain, tmp_path / "packed", "quark_fp8_channel")
    edit_config(packed, quantization_config=quark(quark_fp8("per_channel"), None))
    assert_same_logits(from_pretrained(packed, device="cpu"), stock_model(plain))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="input_tensors is null"):
        from_pretrained(packed, device="cuda:0")


@pytest.mark.parametrize("weight", ["self_attn.q_proj.weight", "mlp.experts.5.down_proj.weight"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scale: None, r"lack their scales.*layers\.1"),
        (lambda scale: scale * torch.nan, r"layers\.1.*NaN"),
        (lambda scale: torch.ones(3, 3), r"layers\.1.*scale.* \[3, 3\]"),
    ],
)
def test_a_missing_or_damaged_scale_is_named(tmp_path, weight, damage, message):
    packed = quantized_copy(small_checkpoint(tmp_path / "plain", "qwen3_moe"), tmp_path / "packed", "fp8_block")
    tensors, name = read_tensors(packed), f"model.layers.1.{weight}_scale_inv"
    tensors[name] = damage(tensors[name])
    write_tensors(packed, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(ValueError, match=message):
        from_pretrained(packed, device="cpu")


def test_quantised_tensors_need_their_config_section(tmp_path):
    packed = quantized_copy(small_checkpoint(tmp_path / "plain", "mixtral"), tmp_path / "packed", "fp8_block")
    with pytest.raises(ValueError, match="this checkpoint is FP8"):
        from_pretrained(packed, device="cpu", quantize="mxfp4")
    edit_config(packed, quantization_config=None)
    with pytest.raises(ValueError, match="lacks its quantization_config"):
        from_pretrained(packed, device="cpu")
