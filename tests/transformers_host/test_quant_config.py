"""The format of a model's experts, from its small files alone, in the spellings that publishers use."""

import json

import pytest

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.formats import MXFP4
from rtp_llm_mori.hosts.transformers.description import Experts
from tests.transformers_host.checkpoints import edit_config, small_config
from tests.transformers_host.quantized import BLOCK_FP8, QUARK_FP4, quark, quark_fp8

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
QUARK_FP8 = quark(quark_fp8("per_channel"), None)["global_quant_config"]
QUARK_INT8 = {"weight": {"dtype": "int8"}}


def compressed(*groups, **changes):
    groups = {f"group_{n}": {"targets": [target], "weights": weights} for n, (target, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | changes


def mixed(algorithm, name):
    layers = {name.format(layer): {"quant_algo": algorithm} for layer in range(3)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def described(folder, section, family="deepseek_v3", **changes):
    """There are no weights, so whatever is said comes before any download."""
    small_config(family).save_pretrained(folder)
    edit_config(folder, quantization_config=section, **changes)
    return folder


@pytest.mark.parametrize(
    ("section", "format"),
    [
        ({"quant_method": "FP8", "weight_block_size": [128, 128]}, "fp8_block"),
        ({"quant_method": "fp8", "weight_block_size": None}, "fp8_channel"),
        (BLOCK_FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]}, "fp8_block"),
        (BLOCK_FP8 | {"ignored_layers": ["mlp.experts"]}, "bf16"),
        (BLOCK_FP8 | {"store_dtype": "mxfp4"}, "mxfp4"),
        (BLOCK_FP8 | {"expert_dtype": "fp4"} | mixed("NVFP4", "layers.{}.mlp.experts"), "nvfp4"),
        (quark(quark_fp8("per_block"), None), "fp8_block"),
        (quark(QUARK_FP4, None, layer_quant_config={"*self_attn*": QUARK_FP8, "*shared_exp*": QUARK_FP8}), "mxfp4"),
        (quark(QUARK_FP4, None, layer_quant_config={"*mlp*": QUARK_FP8}), "fp8_channel"),
        (quark(QUARK_FP4, None, layer_quant_config={"model.layers.3.*": QUARK_INT8, "mtp*": QUARK_INT8}), "mxfp4"),
        (quark(QUARK_FP4, None, exclude=["*.experts.*"]), "bf16"),
        (compressed(("Linear", INT4), ignore=[r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", "re:.*gate$"]), "int4"),
        (compressed(("re:mtp.*", INT8), ("re:.*experts.*", INT4 | {"actorder": "weight"})), "int4"),
        (compressed(("Linear", INT4 | {"group_size": 256, "symmetric": False})), "int4_g128_zp"),
        (compressed(("re:.*self_attn.*", INT4)), "bf16"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "int4_g128"),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*experts.*": {"group_size": 32}}}, "int4"),
        (AWQ | {"modules_to_not_convert": ["mlp.gate", "model.layers.0."]}, "int4_g64_zp"),
        (GPTQ | {"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 16}}}, "int4_g128"),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "ignore": ["model.layers.0*"]}, "nvfp4"),
        ({"quant_method": "modelopt"} | mixed("FP8", "language_model.model.layers.{}.mlp.experts"), "fp8_channel"),
        ({"quant_method": "modelopt"} | mixed("MXFP8", "model.layers.{}.self_attn.o_proj"), "bf16"),
    ],
)
def test_a_section_gives_the_format_of_the_experts_that_run(tmp_path, section, format):
    assert Experts.of(described(tmp_path, section)).format.name == format


def test_rules_may_use_the_checkpoints_names_and_not_the_modules(tmp_path):
    section = mixed("NVFP4", "model.layers.{}.block_sparse_moe.experts")
    assert Experts.of(described(tmp_path, section, "mixtral")).format.name == "nvfp4"
    # Mixtral's experts have no gate_proj, so this names its router alone.
    assert Experts.of(described(tmp_path, quark(QUARK_FP4, None, exclude=["*gate*"]), "mixtral")).format == MXFP4


@pytest.mark.parametrize(
    ("file", "content", "format"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, "nvfp4"),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "sym": False}, "int4_g64_zp"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "int4_zp"),
    ],
)
def test_a_side_file_counts_unless_the_config_names_another_method(tmp_path, file, content, format):
    (tmp_path / file).write_text(json.dumps(content))
    assert Experts.of(described(tmp_path, None)).format.name == format
    assert Experts.of(described(tmp_path, quark(QUARK_FP4, None))).format.name == "mxfp4"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"bits": 4}, "quant_method is 'none'"),
        (compressed(config_groups=["Linear"]), "malformed quantization_config"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (BLOCK_FP8 | {"expert_dtype": "fp6"}, "expert_dtype is 'fp6'"),
        (BLOCK_FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        (quark({"dtype": "int8"}, None), "dtype is 'int8'"),
        (quark(QUARK_FP4, {"dtype": "fp6_e2m3"}), "dtype is 'fp6_e2m3'"),
        (quark(QUARK_FP4 | {"group_size": 16}, None), "group_size is 16"),
        (quark([QUARK_FP4, quark_fp8("per_tensor")], None), "fp4 then fp8_e4m3"),
        (quark(QUARK_FP4, None, export={"weight_format": "fake_quantized"}), "weight_format is 'fake_quantized'"),
        (quark(QUARK_FP4, None, algo_config=[{"name": "rotation", "r4": True}]), r"rotates activations .*\(r4\)"),
        (quark(QUARK_FP4, None, layer_quant_config={"*down_proj": QUARK_FP8}), "down is fp8_channel, up is mxfp4"),
        (quark(QUARK_FP4, None, layer_quant_config={"*layers.2.self_attn*": QUARK_INT8}), r"layers\.2.*'int8'"),
        (compressed(("Linear", INT8)), "weights are int8"),
        (compressed(("Linear", INT4 | {"actorder": "group"})), "actorder is 'group'"),
        (compressed(("Linear", INT4), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed(transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}), "rotates"),
        (GPTQ | {"desc_act": True}, "desc_act is true"),
        (GPTQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"group_size": 16}, "group_size is 16"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "experts are MXFP8"),
    ],
)
def test_what_cannot_be_loaded_is_named_and_still_gives_its_shape(tmp_path, section, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(described(tmp_path, section), device="cpu")
    with pytest.raises(ValueError, match=message):
        Experts.of(tmp_path)
    assert Experts.of(tmp_path, MXFP4).fields["expert_num"] == 8


def test_a_model_that_transformers_does_not_know_is_described_by_its_config(tmp_path):
    text = {"hidden_size": 512, "routed_expert_hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 12}
    text |= {"num_experts_per_token": 3, "hidden_act": "situ", "activation_situ_beta": 2.0, "num_hidden_layers": 4}
    text |= {"quantization_config": compressed(("Linear", {"type": "float", "num_bits": 4, "group_size": 32}))}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "later_moe", "text_config": text}))
    experts = Experts.of(tmp_path)
    shape = {"hidden_size": 256, "intermediate_size": 96, "expert_num": 12, "moe_k": 3}
    assert experts.format == MXFP4
    assert experts.fields.items() >= (shape | {"activation": "situ", "situ_beta": 2.0}).items()
