"""The layer on one rank: its arithmetic, and what it refuses."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from rtp_llm_mori import ExpertWeights, FusedMoeFactory, MoeConfig
from rtp_llm_mori.formats import BF16
from rtp_llm_mori.spec.layer_spec import Hardware, LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import choose
from tests.reference import (
    FORMATS,
    activation_dtype,
    random_batch,
    random_weights,
    reference,
    row_error,
    shard,
    tolerance,
)

CONFIG = MoeConfig(hidden_size=64, intermediate_size=32, expert_num=4, moe_k=2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layer(config=CONFIG, format="bf16", device="cpu"):
    return FusedMoeFactory(config).create(shard(random_weights(config, format), range(config.expert_num), device))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "fields",
    [
        {"activation": "silu", "swiglu_limit": 0.5},
        {"activation": "gelu", "hidden_size": 160, "intermediate_size": 224},
        {"activation": "gelu_tanh"},
        {"activation": "relu"},
        {"activation": "gpt_oss", "hidden_size": 288, "intermediate_size": 704},
    ],
    ids=lambda fields: fields["activation"],
)
def test_every_format_and_activation_matches_the_reference(format, fields):
    config = CONFIG.replace(**fields)
    weights = random_weights(config, format, bias=True)
    x, *routes = random_batch(config, 9, activation_dtype(format))
    out = FusedMoeFactory(config).create(weights)(x * 4, *routes)
    assert row_error(out, reference(config, weights, x * 4, *routes)) < min(tolerance(format), 2e-2)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel"])
def test_fp8_scales_are_told_apart_at_an_inner_width_of_one(format):
    assert layer(CONFIG.replace(intermediate_size=1), format).case.format.name == format


def test_slots_are_added_in_their_own_order():
    config = MoeConfig(hidden_size=1, intermediate_size=1, expert_num=3, moe_k=3, activation="relu")
    moe = FusedMoeFactory(config).create(ExpertWeights(torch.ones(3, 2, 1), torch.ones(3, 1, 1)))
    out = moe(torch.ones(2, 1), torch.tensor([[2.0**24, 1, -(2.0**24)]] * 2), torch.tensor([[0, 1, 2], [0, 2, 1]]))
    assert out.tolist() == [[0], [0]]


def test_mxfp4_stays_packed_and_a_slice_does_not_keep_the_rest_alive():
    every = random_weights(CONFIG.replace(expert_num=16)).to_mxfp4()
    mine = shard(every, range(4))
    moe = FusedMoeFactory(CONFIG).create(mine)
    assert sum(part.untyped_storage().nbytes() for part in moe.buffers()) == 4 * 3 * 64 * 32 * 17 // 32


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x, w, i: (x[:, :63], w, i), r"hidden_states has shape \[3, 63\]; it must be \[tokens, 64\]"),
        (lambda x, w, i: (x[None], w, i), r"hidden_states has shape \[1, 3, 64\]"),
        (lambda x, w, i: (x, w[:2], i), r"topk_weights has shape \[2, 2\]; it must be \[3, 2\]"),
        (lambda x, w, i: (x.float(), w, i), "hidden_states is torch.float32; this layer takes torch.bfloat16"),
        (lambda x, w, i: (x, i, w), "topk_weights is torch.int64"),
        (lambda x, w, i: (x, w, i.to("meta")), "topk_ids is on meta; move it to cpu"),
        (lambda x, w, i: (x, w, i.tolist()), "topk_ids is a list"),
        (lambda x, w, i: (x, w, i * 0 + 4), r"topk_ids holds 4; ids must be below expert_num \(4\)"),
    ],
)
def test_bad_input_is_named_and_the_layer_still_works(spoil, words):
    moe, batch = layer(), random_batch(CONFIG, 3)
    before = moe(*batch)
    with pytest.raises(ValueError, match=words):
        moe(*spoil(*batch))
    assert torch.equal(moe(*batch), before)


@pytest.mark.gpu
def test_on_a_gpu_a_bad_id_gives_nan_and_raises_by_the_end_of_the_next_call():
    moe, (x, weights, ids) = layer(device="cuda"), random_batch(CONFIG, 3, device="cuda")
    good, wild = moe(x, weights, ids), ids.clone()
    wild[1, 0] = 2**32 + 1
    with pytest.raises(ValueError, match="past the last expert"):
        out = moe(x, weights, wild)
        assert out[1].isnan().all() and torch.equal(out[::2], good[::2])
        moe(x, weights, ids)
    assert torch.equal(moe(x, weights, ids), good)


def spoiled(format, name, change):
    weights = random_weights(CONFIG, format)
    return replace(weights, **{name: change(getattr(weights, name))})


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (spoiled("bf16", "down", lambda t: t.mT), r"down has shape \[4, 32, 64\].* need \[4, 64, 32\]"),
        (spoiled("bf16", "gate_up", lambda t: t[:2]), "this rank's 4 bf16 experts"),
        (spoiled("bf16", "down", lambda t: t.half()), "they must match"),
        (spoiled("bf16", "gate_up", lambda t: t.double()), "gate_up is torch.float64"),
        (spoiled("bf16", "down", lambda t: t.to("meta")), "down is on meta"),
        (spoiled("bf16", "down_scale", lambda _: torch.ones(4, 64)), "take no down_scale"),
        (spoiled("mxfp4", "down_scale", lambda _: None), "need down_scale"),
        (spoiled("mxfp4", "down_scale", lambda t: t.float()), "E8M0"),
        (spoiled("mxfp4", "down_scale", lambda t: t | 255), "down_scale holds NaN"),
        (spoiled("fp8_block", "gate_up_scale", lambda t: t * torch.nan), "gate_up_scale holds NaN"),
        (spoiled("fp8_block", "down", lambda t: torch.full_like(t, torch.nan)), "down holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights_are_named(weights, words):
    with pytest.raises(ValueError, match=words):
        FusedMoeFactory(CONFIG).create(weights)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"executor": "cutlass"}, "executor is 'cutlass'; choose one of auto, .*torch"),
        ({"router": "torch_distributed"}, "TorchDistributedRouter declines: There is only one rank"),
        ({"use_mori_ep": True}, "MoRI"),
        ({"activation_dtype": "float16"}, "convert the weights"),
        ({"tp_size": 2}, "tp_size is 2"),
    ],
)
def test_what_cannot_run_is_an_error_with_the_reason(fields, words):
    if torch.version.hip and "use_mori_ep" in fields:
        pytest.skip("MoRI may be usable here")
    with pytest.raises(ValueError, match=words):
        layer(CONFIG.replace(**fields))


def test_buffers_that_cannot_fit_the_card_are_refused_with_the_figure():
    card = Hardware(torch.device("cpu"), "cpu", 1, "small", memory=2**30)
    config = CONFIG.replace(hidden_size=4096, max_tokens_per_rank=2**16)
    with pytest.raises(ValueError, match=r"65536 on 2 ranks needs 3\.0 GiB of buffers, and the card has 1\.0"):
        choose(LayerSpec(config, card, Placement(4, 2), BF16, torch.bfloat16))


def test_a_config_without_a_shape_builds_nothing():
    with pytest.raises(ValueError, match="needs intermediate_size, moe_k"):
        FusedMoeFactory(MoeConfig(hidden_size=8, expert_num=2))


def test_the_choice_is_logged_once_and_calls_log_nothing(caplog):
    with caplog.at_level(logging.DEBUG, "rtp_llm_mori"), FusedMoeFactory(CONFIG) as factory:
        for _ in range(2):
            factory.create(random_weights(CONFIG))(*random_batch(CONFIG, 2))
    assert ["LocalRouter + TorchExperts" in record.message for record in caplog.records] == [True]


def test_a_step_refuses_more_tokens_than_it_planned_and_does_not_nest():
    factory = FusedMoeFactory(CONFIG)
    moe = factory.create(random_weights(CONFIG))
    with pytest.raises(ValueError, match="has 5 tokens and the step has room for 4"), factory.step(4):
        moe(*random_batch(CONFIG, 5))
    with pytest.raises(RuntimeError, match="do not nest"), factory.step(4), factory.step(4):
        pass


@pytest.mark.parametrize("counts", [3, [1, 1], [-1], [1.0], torch.tensor([1])], ids=repr)
def test_counts_that_are_not_one_int_a_rank_are_named(counts):
    with pytest.raises(ValueError, match="pass a list of 1 ints"), FusedMoeFactory(CONFIG).step(counts=counts):
        pass


def test_closing_twice_is_fine_and_use_after_closing_raises():
    with FusedMoeFactory(CONFIG) as factory:
        moe = factory.create(random_weights(CONFIG))
    factory.close()
    for use in (lambda: moe(*random_batch(CONFIG, 1)), lambda: factory.create(random_weights(CONFIG)), moe.warmup):
        with pytest.raises(RuntimeError, match="it was closed"):
            use()


def test_casting_a_layer_is_refused_unless_it_changes_nothing():
    moe = layer(format="fp8_block").to("cpu", torch.bfloat16)
    assert moe.executor.gate_up.dtype == torch.float8_e4m3fn
    with pytest.raises(RuntimeError, match=r"cannot become torch\.float32"):
        moe.float()


def test_backward_fails_instead_of_losing_gradients():
    moe, (x, *routes) = layer(), random_batch(CONFIG, 3)
    out = moe(x.clone().requires_grad_(), *routes)
    assert torch.equal(out, moe(x, *routes))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_whole_for_any_batch(device):
    moe = layer(device=device)
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor")
    for tokens in (3, 17):
        batch = random_batch(CONFIG, tokens, device=device)
        assert torch.equal(compiled(*batch), moe(*batch))


def test_importing_needs_torch_alone():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['triton', 'transformers', 'mori', 'aiter']))"
    check = "import rtp_llm_mori.factory, torch; sys.exit(torch.cuda.is_initialized())"
    assert subprocess.run([sys.executable, "-c", f"{hidden}; {check}"]).returncode == 0
