"""What the exporters' libraries write gives the logits of the values that they read back."""

import pytest
import torch

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.hosts.transformers.description import Experts
from tests.transformers_host.checkpoints import (
    assert_same_logits,
    edit_config,
    random_tokens,
    read_tensors,
    small_checkpoint,
    stock_model,
    write_tensors,
)
from tests.transformers_host.exporters import EXPORTS
from tests.transformers_host.quantized import LINEAR, quantized_copy

SHAPE = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64, "num_experts": 3, "num_hidden_layers": 1}


def exported(tmp_path, export):
    section, write = EXPORTS[export][1]()
    plain = small_checkpoint(tmp_path / "plain", "qwen3_moe", **SHAPE)
    return plain, quantized_copy(plain, tmp_path / "packed", (section, LINEAR, write))


@pytest.mark.parametrize("export", EXPORTS)
def test_experts_and_dense_layers_mean_what_the_exporter_says(tmp_path, export):
    plain, packed = exported(tmp_path, export)
    model = from_pretrained(packed, device="cpu")
    assert model.moe_factory.layers[0].case.format.name == Experts.of(packed).format.name == EXPORTS[export][0]
    if export == "compressed nvfp4":  # the library reads it back in bfloat16
        ours, theirs = (it(random_tokens(2, 11)).logits for it in (model, stock_model(plain)))
        assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() < 0.02
    else:
        assert_same_logits(model, stock_model(plain))


def test_gptqs_second_format_stores_zero_points_as_they_are(tmp_path):
    plain, packed = exported(tmp_path, "gptq")
    tensors = read_tensors(packed)
    write_tensors(packed, {name: it + 0x11111111 if "qzeros" in name else it for name, it in tensors.items()})
    with pytest.raises(ValueError, match="is symmetric, and its zero points are not"):
        from_pretrained(packed, device="cpu")
    edit_config(packed, quantization_config=EXPORTS["gptq"][1]()[0] | {"checkpoint_format": "gptq_v2"})
    assert_same_logits(from_pretrained(packed, device="cpu"), stock_model(plain))


@pytest.mark.parametrize("module", ["mlp.experts.2.up_proj", "self_attn.q_proj"])
def test_reordered_inputs_are_refused_even_if_the_config_is_silent(tmp_path, module):
    _, packed = exported(tmp_path, "gptq")
    tensors, name = read_tensors(packed), f"model.layers.0.{module}.g_idx"
    write_tensors(packed, tensors | {name: torch.roll(tensors[name], 1)})
    with pytest.raises(ValueError, match=f"{module}.*g_idx reorders"):
        from_pretrained(packed, device="cpu")
