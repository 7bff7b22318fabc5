"""The configs of published models, with fewer layers."""

import json
from pathlib import Path

_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "head_dim": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {"gpt-oss-mxfp4": _GPT_OSS, "qwen-fp8": _QWEN | {"quantization_config": _FP8}, "qwen-bf16": _QWEN}


def write_config(folder: Path, model: str, layers: int) -> Path:
    config = MODELS[model] | {"num_hidden_layers": layers, "max_position_embeddings": 131072, "dtype": "bfloat16"}
    if config.get("quantization_config") == _FP8:  # only the experts
        dense = ("mlp.gate", *(f"self_attn.{it}_proj" for it in "qkvo"))
        ignored = [f"model.layers.{layer}.{name}" for layer in range(layers) for name in dense]
        config["quantization_config"] = _FP8 | {"ignored_layers": ["lm_head", *ignored]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder
