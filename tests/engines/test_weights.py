"""Layouts that the engines deliver only on a GPU, and what the plugin does with experts that it cannot reach."""

import pytest
import torch

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.hosts.common.experts import check_attached
from rtp_llm_mori.hosts.common.weights import take_weights, unreadable
from tests.reference import random_weights

CONFIG = MoeConfig(hidden_size=96, intermediate_size=160, expert_num=2, moe_k=1)
PADDED = CONFIG.replace(hidden_size=256, intermediate_size=256)
NAMES = {"": "weight", "_scale": "weight_scale", "_bias": "weight_bias"}


def module_of(tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


def padded(tensor, like):
    """With bytes that are NaN in FP8 and as an MX scale, since an engine need not clear its padding."""
    whole = torch.full((*like.shape[:-1], like.shape[-1] * like.itemsize), 255, dtype=torch.uint8).view(like.dtype)
    whole[tuple(map(slice, tensor.shape))] = tensor
    return whole


@pytest.mark.parametrize(
    ("format", "interleaved"), [("mxfp4", True), ("mxfp4", False), ("fp8_block", False), ("fp8_channel", False)]
)
def test_padding_is_cut_off_and_rows_are_put_in_order(format, interleaved):
    weights, large = (random_weights(config, format, bias=True).tensors() for config in (CONFIG, PADDED))
    delivered = {}
    for name, tensor in weights.items():
        if name.startswith("down"):
            delivered[f"w2_{NAMES[name.removeprefix('down')]}"] = padded(tensor, large[name])
        else:
            halves = [padded(half, large[name].chunk(2, 1)[0]) for half in tensor.chunk(2, 1)]
            whole = torch.stack(halves, 2 if interleaved else 1).flatten(1, 2)
            delivered[f"w13_{NAMES[name.removeprefix('gate_up')]}"] = whole
    module = module_of(delivered)
    taken = take_weights(module, CONFIG, interleaved).tensors()
    assert taken.keys() == weights.keys()
    assert all(torch.equal(taken[name].float(), weights[name].float()) for name in weights)
    assert not any(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("dtype", "extra", "is_sharded", "reason"),
    [
        (torch.float8_e4m3fn, {}, True, "160 rows of an expert cut FP8 blocks"),
        (torch.bfloat16, {}, False, "torch.bfloat16 with scales"),
        (torch.float8_e4m3fn, {"w13_smooth": torch.ones(1)}, False, "would be ignored: w13_smooth"),
    ],
)
def test_what_cannot_be_read_is_known_from_the_parameters(dtype, extra, is_sharded, reason):
    tensors = {"w2_weight": torch.empty(2, 96, 160, dtype=dtype), "w2_weight_scale_inv": torch.ones(2, 1, 2)}
    (found,) = unreadable(module_of(tensors | extra), is_sharded)
    assert reason in found


def test_experts_that_the_plugin_did_not_take_stop_the_engine():
    dense = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    check_attached(
        torch.nn.ModuleDict(
            {"shared_experts": dense, "w13": dense[0], "experts": module_of({"w13_weight": torch.empty(0)})}
        )
    )
    for experts in (dense, module_of({"w13_weight": torch.ones(1)}), module_of({"gate_up_proj": torch.ones(1)})):
        with pytest.raises(ValueError, match=r"could not attach to every MoE layer: ModuleDict keeps experts\."):
            check_attached(torch.nn.ModuleDict({"experts": experts}))
