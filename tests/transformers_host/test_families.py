"""Each named family, as Transformers saves it, gives stock Transformers' logits."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.mixtral import modeling_mixtral

from rtp_llm_mori import from_pretrained
from tests.transformers_host.checkpoints import (
    FAMILIES,
    assert_same_logits,
    edit_config,
    random_tokens,
    randomize,
    read_tensors,
    small_checkpoint,
    small_config,
    stock_model,
    write_tensors,
)
from tests.transformers_host.quantized import STACKS, quantized_copy
from tests.transformers_host.sweep import SPECIAL, families, verdict


@pytest.mark.parametrize("shard_size", ["1GB", "50KB"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_stock(tmp_path, family, shard_size):
    folder = small_checkpoint(tmp_path, family, shard_size=shard_size)
    model, stock = from_pretrained(folder, device="cpu", max_tokens_per_rank=7), stock_model(folder)
    assert type(model) is type(stock)
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    assert len([gate for gate in model.modules() if hasattr(gate, "topk")]) == len(model.moe_factory.layers)
    assert_same_logits(model, stock)


@pytest.mark.parametrize("odd", ["gate", "logits", "block"])
def test_a_gate_that_topk_cannot_stand_for_is_kept(tmp_path, monkeypatch, odd):
    gate = modeling_mixtral.MixtralTopKRouter.forward

    def squared_weights(self, x):
        logits, weights, ids = gate(self, x)
        return logits, weights.square(), ids

    def doubled_weights(self, x):
        _, weights, ids = self.gate(x.flatten(0, 1))
        return self.experts(x.flatten(0, 1), ids, 2 * weights).view_as(x)

    if odd == "block":
        monkeypatch.setattr(modeling_mixtral.MixtralSparseMoeBlock, "forward", doubled_weights)
    else:
        forward = squared_weights if odd == "gate" else lambda self, x: gate(self, x.tanh())
        monkeypatch.setattr(modeling_mixtral.MixtralTopKRouter, "forward", forward)
    model = from_pretrained(small_checkpoint(tmp_path, "mixtral"), device="cpu")
    assert not any(hasattr(module, "topk") for module in model.modules())
    assert_same_logits(model, stock_model(tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16"])
def test_dense_tensors_get_the_dtypes_that_stock_gives_them(tmp_path, dtype):
    folder = small_checkpoint(tmp_path, "deepseek_v3")
    model, stock = from_pretrained(folder, device="cpu", dtype=dtype), stock_model(folder, dtype=dtype)
    expected = stock.state_dict()
    torch.testing.assert_close(
        model.state_dict(), {name: expected[name] for name in model.state_dict()}, atol=0, rtol=0
    )
    assert model(random_tokens(1, 3)).logits.dtype == stock.dtype


@pytest.mark.parametrize(
    ("hidden_act", "expected"),
    [
        ("gelu", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("relu", "relu"),
        ("swish", "silu"),
    ],
)
def test_the_gate_is_known_by_what_it_computes(tmp_path, hidden_act, expected):
    folder = small_checkpoint(tmp_path, "mixtral", hidden_act=hidden_act)
    model = from_pretrained(folder, device="cpu")
    assert model.moe_factory.config.activation == expected
    assert_same_logits(model, stock_model(folder))


def multimodal_checkpoint(folder, family, text):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder


def llama4_checkpoint(folder, **changes):
    text = small_config("mixtral").to_diff_dict() | {"model_type": "llama4_text", "rope_parameters": None}
    text |= {"intermediate_size_mlp": 48, "head_dim": 16, "interleave_moe_layer_step": 2} | changes
    vision = dict.fromkeys(["hidden_size", "intermediate_size", "vision_output_dim", "projector_input_dim"], 16)
    vision |= {"projector_output_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("stacked", [True, False])
def test_qwen3_5_as_published_with_a_vision_tower_and_a_draft_layer(tmp_path, stacked):
    folder = multimodal_checkpoint(tmp_path, "qwen3_5_moe", small_config("qwen3_5_moe_text").to_dict())
    stock = stock_model(folder)
    tensors = {name: tensor for name, tensor in read_tensors(folder).items() if ".experts." not in name}
    assert any(name.startswith("model.visual.") for name in tensors)
    paths = ("model.language_model.layers.0", "model.language_model.layers.1", "mtp.layers.0")
    for path, layer in zip(paths, (0, 1, 0), strict=True):
        gate_up, down = (part.detach().clone() for part in stock.model.layers[layer].mlp.experts.parameters())
        if stacked:
            tensors |= {f"{path}.mlp.experts.gate_up_proj": gate_up, f"{path}.mlp.experts.down_proj": down}
            continue
        for part, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            tensors |= {f"{path}.mlp.experts.{e}.{part}_proj.weight": rows.clone() for e, rows in enumerate(stack)}
    write_tensors(folder, tensors)
    assert_same_logits(from_pretrained(folder, device="cpu"), stock)


def test_qwen3_vl_with_its_transposed_stacks(tmp_path):
    text = small_config("qwen3_moe", moe_intermediate_size=48).to_dict()
    text |= {"model_type": "qwen3_vl_moe_text", "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    folder = multimodal_checkpoint(tmp_path, "qwen3_vl_moe", text)
    stock = AutoModelForImageTextToText.from_pretrained(folder)
    stacks = {name: part.detach().mT for name, part in stock.named_parameters() if ".experts." in name}
    write_tensors(folder, read_tensors(folder) | stacks)
    assert_same_logits(from_pretrained(folder, device="cpu"), stock)


def test_deepseeks_draft_layer_is_skipped_only_where_the_config_declares_it(tmp_path):
    folder = small_checkpoint(tmp_path, "deepseek_v3")
    stock, tensors = stock_model(folder), read_tensors(folder)
    draft = {name.replace("layers.2.", "layers.3."): part.clone() for name, part in tensors.items() if "s.2." in name}
    write_tensors(folder, draft | tensors | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    edit_config(folder, num_nextn_predict_layers=1)
    assert_same_logits(from_pretrained(folder, device="cpu"), stock)
    edit_config(folder, num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"no use for model\.layers\.3\.eh_proj\.weight"):
        from_pretrained(folder, device="cpu")


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_weighs_each_experts_input(tmp_path, top_k):
    folder = llama4_checkpoint(tmp_path, num_experts_per_tok=top_k)
    assert_same_logits(from_pretrained(folder, device="cpu"), AutoModelForImageTextToText.from_pretrained(folder))


def test_llama4_as_modelopt_stores_it_with_one_scale_for_a_stack(tmp_path):
    def write(name, shape):
        codes = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
        scales = {f"{name}_{kind}_scale": torch.tensor(2e-3) for kind in ("weight", "input")}
        return {name: codes} | scales, codes.float() * 2e-3

    plain, section = llama4_checkpoint(tmp_path / "plain"), {"quant_method": "modelopt", "quant_algo": "FP8"}
    packed = quantized_copy(plain, tmp_path / "packed", (section, STACKS, write))
    assert_same_logits(from_pretrained(packed, device="cpu"), AutoModelForImageTextToText.from_pretrained(plain))


@pytest.mark.parametrize(
    ("family", "setting"), [("bailing_hybrid", "expert_swiglu_limit_list"), ("step3p7", "swiglu_limits")]
)
@torch.no_grad()
def test_limits_may_differ_by_layer_and_follow_the_activation(tmp_path, monkeypatch, family, setting):
    if family not in families():
        pytest.skip("this Transformers lacks it")
    text = {"step3p7": "step3p5"}.get(family, family)
    monkeypatch.setitem(SPECIAL, text, SPECIAL[text] | {setting: [0, 0, 0.5, 0.25]})
    assert "matches" in verdict(family, tmp_path)
    activations = [layer.case.activation[:2] for layer in from_pretrained(tmp_path, device="cpu").moe_factory.layers]
    assert activations[-2:] == [("silu_then_clamp", 0.5), ("silu_then_clamp", 0.25)]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("deepseek_v4", "matches"),  # a clamped gate
        ("minimax_m3_vl_text", "matches"),  # gpt-oss's gate, not interleaved
        ("qwen3_omni_moe_thinker", "matches"),  # its initialiser reaches into the experts
        ("nemotron_h", "matches"),  # no gate
        ("step3p7", "matches"),  # gate and up stacked apart
        ("inkling2_text", "matches"),  # soft caps
        ("ernie4_5_vl_moe", "matches"),  # experts of two widths, of which some are skipped
        ("diffusion_gemma", "matches"),  # two stacks that share their experts
        ("muse_spark", "normalises each expert's output"),
    ],
)
@torch.no_grad()
def test_an_unusual_family_matches_stock_or_is_refused_by_name(tmp_path, family, expected):
    if family not in families():
        pytest.skip("this Transformers lacks it")
    assert expected in verdict(family, tmp_path)
