"""The reference that rounds as our kernels do, against those kernels."""

import pytest
import torch

from rtp_llm_mori.measure.reference import row_errors
from rtp_llm_mori.measure.rounding import rounded_output
from rtp_llm_mori.spec.rows import Rows
from tests.kernels.layers import FORMATS, Layer, in_interpreter, needs_triton


def agrees(device, format, fields):
    layer = Layer(device, format, ep_size=2, bias=True, hidden_size=160, intermediate_size=96, **fields)
    x, weights, ids = layer.random.batch(12)
    inputs = [Rows(x, weights, ids)]
    if quantization := layer.executor.input_quantization(layer.case):
        codes, scale = quantization.quantize(x, layer.case.fp8_dtype)
        inputs.append(Rows(codes, weights, ids, scale))
    for rows in inputs:
        out, expected = layer(*rows), rounded_output(layer.case, layer.weights, rows)
        assert row_errors(out, expected.double()).max() < 5e-4
        assert torch.eq(out, expected).float().mean() > 0.98


@needs_triton
@pytest.mark.parametrize(
    ("format", "fields"),
    [
        *((format, {}) for format in dict.fromkeys([*FORMATS, "nvfp4", "int4"])),
        ("fp8_block", {"activation": "gpt_oss", "activation_dtype": "float16"}),
        ("int4_g64_zp", {"activation": "situ", "activation_dtype": "float16"}),
    ],
)
def test_interpreted_kernels_give_nearly_the_same_bits(format, fields):
    in_interpreter(agrees, format, fields)
