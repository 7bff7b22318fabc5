"""`python -m tests.transformers_host.sweep [TYPE ...]`: every installed family with the standard experts module.

Each gets a small random checkpoint, and must match stock Transformers or be refused with a reason.
One family needs SciPy.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import configuration_auto, modeling_auto

from rtp_llm_mori import TopK, from_pretrained
from rtp_llm_mori.hosts.transformers.model_config import experts_modules
from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries
from tests.transformers_host.checkpoints import random_tokens, randomize

SMALL = {
    64: "hidden_size out_hidden_size embed_dim d_model text_hidden_size projection_dim hidden_size_per_layer_input",
    48: "intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp dense_intermediate_size",
    300: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: "q_lora_rank kv_lora_rank o_lora_rank",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads",
    4: "num_attention_heads num_key_value_heads num_heads linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts n_group depth",
    1: "topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
LAYERS = 4
_SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_OWN_CACHES = {"kv_source_layers": [0, 1, 2, 3]}
# What a family's defaults leave unset or tie to other sizes.
SPECIAL = {
    "bailing_hybrid": {"num_expert_group": 2},
    "deepseek_ocr2_text": _SPARSE,
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [48, 32],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    },
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "inkling_vision": {"patch_size": 4, "n_layers": 2},
    "kolibri1_1": _OWN_CACHES
    | {"index_layers": [], "index_num_heads": 1, "layer_types": ["sliding_attention"] * LAYERS},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral_large4_text": _OWN_CACHES,
    "qwen3_omni_moe_audio_encoder": {"encoder_attention_heads": 4, "encoder_layers": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def families():
    root = Path(transformers.__file__).parent / "models"
    using = {file.parent.name for file in root.glob("*/modeling_*.py") if "@use_experts_impl" in file.read_text()}
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if transformers.__version__.startswith("5.17."):
        using.discard("diffusion_gemma")  # its default config cannot be built there
    return sorted(name for name in known if configuration_auto.model_type_to_module_name(name) in using)


def shrunk(config):
    """Keywords for a small config of the same kind."""
    changes = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(value) | {"model_type": value.model_type}
        elif name in SIZES and not isinstance(value, list):
            changes[name] = SIZES[name]
        elif name in ("num_hidden_layers", "num_layers"):
            changes[name] = LAYERS
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            changes[name] = value[:2] + value[-2:]
    return changes | SPECIAL.get(config.model_type, {})


def auto_class(family):
    is_causal = family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def verdict(family, folder):
    auto = auto_class(family)
    inputs = {"input_ids": random_tokens(2, 9)}
    inputs |= {"decoder_input_ids": random_tokens(2, 8)} if family == "diffusion_gemma" else {"use_cache": False}
    try:
        config = CONFIG_MAPPING[family](**shrunk(CONFIG_MAPPING[family]()))
        with torch.device("meta"):
            meta_model = auto.from_config(config)
        assert experts_modules(meta_model), "no experts"
        assert sum(part.numel() for part in meta_model.parameters()) < 2e8, "too large"
        config = CONFIG_MAPPING[family](**shrunk(CONFIG_MAPPING[family]()))
        randomize(auto.from_config(config)).save_pretrained(folder)
        expected = auto.from_pretrained(folder, experts_implementation="eager")(**inputs).logits
        assert expected.isfinite().all(), "not finite"
    except Exception as error:
        return f"untested: stock cannot run the small config: {error!r:.200}"
    try:
        model = from_pretrained(folder, device="cpu")
    except ValueError as error:
        return f"refused: {error}"
    calls = []
    for layer in model.moe_factory.layers:
        layer.register_forward_pre_hook(lambda layer, _: calls.append(layer.index))
    error = ((model(**inputs).logits - expected).norm() / expected.norm()).item()
    # A family may skip its vision experts, or have two stacks that each make a pass.
    order = [layer.index for layer in model.moe_factory.call_order]
    in_order = calls == {"ernie4_5_vl_moe": order[::2], "diffusion_gemma": order * 2}.get(family, order)
    gates = sum(isinstance(getattr(module, "topk", None), TopK) for module in model.modules())
    return (
        f"matches: {error:.0e}, {gates} gates fused"
        if error < 1e-4 and in_order
        else f"WRONG: {error:.0e}, layers {calls}"
    )


if __name__ == "__main__":
    quiet_libraries(show_progress=False)
    for family in sys.argv[1:] or families():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                print(family, verdict(family, folder), flush=True)
            except Exception as error:
                print(family, f"WRONG: {error!r:.300}", flush=True)
