"""The random layers and the float32 answer that the commands use."""

import pytest
import torch

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.measure.reference import RandomLayer, row_errors
from tests.reference import reference, row_error

CONFIG = MoeConfig(hidden_size=160, intermediate_size=192, expert_num=5, moe_k=3, activation="gpt_oss")


@pytest.mark.parametrize("format", FORMATS_BY_NAME.values(), ids=str)
def test_the_float32_answer_agrees_with_the_independent_one(format):
    layer = RandomLayer(CONFIG, format, bias=True)
    weights, batch = layer.weights(range(5)).checked(5, 160, 192), layer.batch(9)
    assert weights.format is format
    assert row_error(layer.output(*batch), reference(CONFIG, weights, *batch)) < 1e-5
    share = reference(CONFIG, layer.weights([3, 4]), *batch, first_expert=3)
    assert row_error(layer.output(*batch, experts=[3, 4]), share) < 1e-5


def test_an_expert_depends_on_its_id_and_the_seed_alone():
    whole = RandomLayer(CONFIG).weights(range(5)).down
    assert torch.equal(RandomLayer(CONFIG).weights([3]).down[0], whole[3])
    assert not torch.equal(whole[2], whole[3])
    assert not torch.equal(RandomLayer(CONFIG, seed=1).weights([3]).down[0], whole[3])
    assert RandomLayer(CONFIG).weights([]).down.shape == (0, 160, 192)


def test_nan_is_an_infinite_error_and_a_right_zero_is_none():
    expected = torch.tensor([[3.0, 4.0], [3.0, 4.0], [0.0, 0.0]])
    out = torch.tensor([[3.0, 1.5], [3.0, torch.nan], [0.0, 0.0]])
    assert row_errors(out, expected).tolist() == [0.5, torch.inf, 0.0]
