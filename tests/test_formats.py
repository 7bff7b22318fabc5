"""Every format and activation on the torch executor, and the forms that `ExpertWeights` takes them in."""

from dataclasses import replace

import pytest
import torch

from rtp_llm_mori import ALONE, ExpertWeights, FusedMoeFactory, MoeConfig
from rtp_llm_mori.formats import FORMATS_BY_NAME, FP8_CHANNEL, FP32, Quantization
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.spec.activation import ACTIVATION_KINDS
from tests.reference import random_batch, random_weights, reference, row_error

CONFIG = MoeConfig(hidden_size=256, intermediate_size=128, expert_num=3, moe_k=2, activation_dtype="float32")
QUANTIZED = [name for name, format in FORMATS_BY_NAME.items() if format.quantized]


def error_of(config, weights, meaning=None):
    batch = random_batch(config, 9, torch.float32)
    with FusedMoeFactory(config, ALONE) as factory:
        return row_error(factory.create(weights)(*batch), reference(config, meaning or weights, *batch))


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("format", QUANTIZED)
def test_a_format_is_told_by_its_tensors_and_gives_the_right_answer(format, activation):
    config = CONFIG.replace(activation=activation)
    weights = random_weights(config, format, bias=True)
    assert weights.format.name == format
    assert error_of(config, weights) < 1e-5


@pytest.mark.parametrize("limit", [0, 0.5])
@pytest.mark.parametrize("activation", ACTIVATION_KINDS)
def test_an_activation_gives_the_right_answer(activation, limit):
    config = CONFIG.replace(activation=activation, swiglu_limit=limit, situ_beta=0.7, situ_linear_beta=3 * limit)
    assert error_of(config, random_weights(config, "fp32")) < 1e-5


def test_the_routing_weight_may_scale_the_input():
    config = CONFIG.replace(weight_on_input=True)
    layer = RandomLayer(config, FP32, bias=True)
    weights, batch = layer.weights(range(3)), layer.batch(9)
    assert error_of(config, weights) < 1e-5
    assert row_error(layer.output(*batch), reference(config, weights, *batch)) < 1e-5


def test_the_option_lists_the_activations_that_there_are():
    (option,) = (option for option in MoeConfig.options() if option.name == "activation")
    assert tuple(option.choices) == ACTIVATION_KINDS


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_scales_by_tensor_are_spread_over_the_rows(shape):
    first, second = torch.rand(shape) / 999 + 1e-4, torch.rand(3) / 999 + 1e-4
    weights = replace(random_weights(CONFIG, "fp8_channel"), gate_up_scale=first, down_scale=second)
    rows = first.view(3, -1, 1).expand(3, 2, 128).flatten(1)
    assert weights.format == FP8_CHANNEL
    meaning = replace(weights, gate_up_scale=rows, down_scale=second[:, None].expand(3, 256))
    assert error_of(CONFIG, weights, meaning) < 1e-5

    weights = replace(random_weights(CONFIG, "nvfp4"), gate_up_global_scale=first)
    assert error_of(CONFIG, weights, replace(weights, gate_up_global_scale=first.view(3, -1))) < 1e-5


def test_a_named_format_takes_codes_as_bytes_and_refuses_other_weights():
    weights = random_weights(CONFIG, "int4_g64_zp")
    parts = weights.tensors() | {"gate_up": weights.gate_up.view(torch.uint8), "down": weights.down.view(torch.int8)}
    assert error_of(CONFIG, ExpertWeights(**parts, format="INT4"), weights) < 1e-5
    with pytest.raises(ValueError, match=r"format is int4_g128, but .* int4_g64_zp"):
        ExpertWeights(**parts, format="int4_g128")
    with pytest.raises(ValueError, match="format is 'awq'; choose one of"):
        ExpertWeights(**parts, format="awq")


@pytest.mark.parametrize(
    ("format", "name", "damage", "message"),
    [
        ("int4_zp", "down_zero", lambda zero: zero + 16, "from 0 to 15"),
        ("int4_zp", "down_zero", lambda zero: None, "need down_zero"),
        ("int4", "gate_up_scale", lambda scale: scale[..., :1], "every 32, 64 or 128"),
        ("int4", "down_scale", lambda scale: scale / 0, "down_scale holds NaN"),
        ("nvfp4", "gate_up_global_scale", lambda scale: None, "need gate_up_global_scale"),
        ("nvfp4", "down_global_scale", lambda scale: scale / 0, "down_global_scale holds NaN"),
        ("nvfp4", "down_scale", lambda scale: scale.view(torch.uint8), "are float8_e4m3fn"),
    ],
)
def test_damaged_weights_are_named(format, name, damage, message):
    weights = random_weights(CONFIG, format)
    with pytest.raises(ValueError, match=message):
        replace(weights, **{name: damage(getattr(weights, name))}).checked(3, 256, 128)


def test_mxfp8_keeps_four_bits_of_each_value():
    values = (torch.rand(5, 64) + 1) * torch.logspace(-20, 20, 5)[:, None]
    restored = Quantization.MXFP8.dequantize(*Quantization.MXFP8.quantize(values, torch.float8_e4m3fn))
    torch.testing.assert_close(restored, values, rtol=2**-4, atol=0)
