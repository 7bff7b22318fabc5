import logging

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FakeBalanceExpert, FusedMoeFactory, MoeConfig
from tests.ranks import run_ranks
from tests.reference import random_batch, random_weights, reference, row_error, shard


def balanced(layout, tokens, dtype=torch.int64, device="cpu"):
    ids, weights = torch.zeros(layout[1], tokens, dtype=dtype, device=device).T, torch.zeros(tokens, layout[1])
    assert FakeBalanceExpert(*layout)(ids, weights) is None
    assert weights.eq(1).all()
    return ids


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_follow_rtp_llms_formula(dtype, device):
    assert balanced((8, 2, 0, 1, 2), 5, dtype, device).tolist() == [[0, 4], [1, 5], [2, 6], [3, 7], [0, 4]]
    assert balanced((16, 3, 1, 2, 4), 3, dtype, device).tolist() == [[10, 14, 2], [6, 11, 15], [3, 7, 8]]
    assert balanced((16, 3, 1, 2, 4), 0, dtype, device).shape == (0, 3)


def test_the_first_expert_is_rounded_in_float32():
    assert balanced((26, 1, 11, 22, 1), 1).item() == 12  # exactly, 11 * 26 / 22 is 13


@pytest.mark.parametrize(("layout", "words"), [((4, 2, 0, 1, 8), "ep_size is 8"), ((8, 2, 2, 2, 2), "dp_rank is 2")])
def test_impossible_layouts_are_refused(layout, words):
    with pytest.raises(ValueError, match=words):
        FakeBalanceExpert(*layout)


def test_swapped_or_misshapen_arguments_are_refused():
    balance, ids = FakeBalanceExpert(8, 2, 0, 1, 2), torch.zeros(4, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="ids first"):
        balance(ids.float(), ids)
    with pytest.raises(ValueError, match=r"\[tokens, 2\]"):
        balance(ids, torch.zeros(4, 3))


def balanced_layer():
    config = MoeConfig(hidden_size=16, intermediate_size=8, expert_num=8, moe_k=2, fake_balance_expert=True)
    weights, (x, routing, ids) = random_weights(config, "fp32"), random_batch(config, 7, torch.float32)
    given = ids.clone()
    with FusedMoeFactory(config.replace(max_tokens_per_rank=3)) as factory:
        out = factory.create(shard(weights, factory.local_experts))(x, routing, ids)
    expected_ids = balanced((8, 2, dist.get_rank(), 2, 2), 7)
    assert row_error(out, reference(config, weights, x, torch.ones(7, 2), expected_ids)) < 1e-5
    assert torch.equal(ids, given)


def test_the_layer_applies_it_without_touching_its_inputs():
    run_ranks(2, balanced_layer)


def test_start_up_says_once_that_the_output_is_meaningless(caplog, monkeypatch):
    monkeypatch.setenv("FAKE_BALANCE_EXPERT", "1")
    config = MoeConfig.from_env(hidden_size=16, intermediate_size=8, expert_num=8, moe_k=2)
    with caplog.at_level(logging.WARNING), FusedMoeFactory(config) as factory:
        for _ in range(2):
            factory.create(random_weights(config))(*random_batch(config, 2))
    assert caplog.text.count("meaningless") == 1
