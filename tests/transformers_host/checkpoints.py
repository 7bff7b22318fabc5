"""Small random checkpoints, saved by stock Transformers. Each builder returns its folder."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rtp_llm_mori.formats.mxfp4 import dequantize_mxfp4, quantize_mxfp4
from rtp_llm_mori.hosts.transformers.model_config import experts_modules

VOCABULARY = 258  # the bytes, then the end of text and padding
EOS, PAD = 256, 257
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16}
FAMILIES = {
    "granitemoe": {"num_local_experts": 8, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": _QWEN,
    "qwen3_5_moe_text": _QWEN
    | {
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 32,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16, "sliding_window": 8},
}


def small_config(family, **changes):
    return AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)


def randomize(model, seed=0):
    """Weights large enough that the experts decide the output, and no bias left at zero."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith("bias"):
            parameter.data = (torch.randn(parameter.shape, generator=generator) * 0.15).to(parameter.dtype)
    return model.eval()


def small_checkpoint(folder, family="granitemoe", dtype=torch.float32, shard_size="1GB", chat=True, **changes):
    """With a byte tokenizer, so that the commands can run it. `changes` are config fields."""
    model = randomize(AutoModelForCausalLM.from_config(small_config(family, **changes), dtype=dtype))
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer(chat).save_pretrained(folder)
    return Path(folder)


def byte_tokenizer(chat=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<pad>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<pad>", chat_template=CHAT_TEMPLATE if chat else None
    )


def stock_model(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"experts_implementation": "eager"} | options)


def random_tokens(batch, length, seed=0):
    return torch.randint(EOS, (batch, length), generator=torch.Generator().manual_seed(seed))


def assert_same_logits(model, stock):
    tokens = random_tokens(2, 11)
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits, atol=2e-4, rtol=1e-4)


def assert_similar_logits(ours, expected, tolerance=0.04):
    """For bfloat16, where rounding now and then sends a token to another expert."""
    assert ours.isfinite().all()
    assert ((ours.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)).median() < tolerance


def round_experts_to_mxfp4(stock):
    for module in experts_modules(stock).values():
        for stack in (module.gate_up_proj.data, module.down_proj.data):
            rows = stack.mT if module.is_transposed else stack
            rows.copy_(dequantize_mxfp4(*quantize_mxfp4(rows.contiguous())))
    return stock


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=2))
