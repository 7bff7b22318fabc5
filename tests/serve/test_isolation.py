"""One request never changes or fails another."""

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from rtp_llm_mori.hosts.transformers.generate import BAD_LOGITS
from rtp_llm_mori.serve.messages import Request
from tests.ranks import own_gpu, run_ranks
from tests.serve.engines import LONGROPE, alone, finish, load, serve_requests
from tests.serve.test_engine import CACHES_LATENTS
from tests.transformers_host.checkpoints import (
    PAD,
    edit_config,
    randomize,
    read_tensors,
    small_checkpoint,
    small_config,
    stock_model,
    write_tensors,
)

BAD = PAD  # a token that no clean prompt has
PREFIX = [*range(1, 49)]
CLEAN = [Request(f"clean {n}", [*PREFIX, n, n], 5) for n in (1, 2)]


def overflowing(folder, family, dtype=torch.float32):
    tensors = read_tensors(small_checkpoint(folder, family, dtype))
    tensors["model.embed_tokens.weight"][BAD] = torch.inf
    write_tensors(folder, tensors)
    return folder


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", *(["deepseek_v3"] if CACHES_LATENTS else [])])
def test_nan_fails_neither_its_batch_nor_later_requests_with_its_prefix(tmp_path, family, is_padded):
    stock, batcher = stock_model(overflowing(tmp_path, family)), load(tmp_path, kv_cache_tokens=1024)
    batcher._processor.model_runner.pad_inputs = is_padded
    expected = {request.id: alone(stock, request) for request in CLEAN}
    bad = {"short": [*PREFIX, BAD], "read in parts": [*PREFIX, BAD, *PREFIX], "first": [BAD]}
    failed = {name: [BAD_LOGITS] for name in bad}
    assert finish(batcher, *(Request(name, prompt, 3) for name, prompt in bad.items()), *CLEAN) == failed | expected
    assert finish(batcher, *CLEAN) == expected
    assert finish(batcher, *(Request(name, prompt, 3) for name, prompt in bad.items())) == failed


def test_pages_are_not_shared_where_attention_spreads_nan_to_earlier_tokens(tmp_path, monkeypatch):
    stock, batcher = stock_model(overflowing(tmp_path, "mixtral")), load(tmp_path)
    name = batcher._model.config._attn_implementation
    monkeypatch.setitem(AttentionInterface._global_mapping, name, AttentionInterface()[name].args[0])  # as flash does
    assert finish(batcher, Request("bad", [*PREFIX, BAD, *PREFIX], 3)) == {"bad": [BAD_LOGITS]}
    assert finish(batcher, *CLEAN) == {request.id: alone(stock, request) for request in CLEAN}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_huge_but_finite_key_in_float16_stays_behind_its_mask(tmp_path, family):
    tensors = read_tensors(small_checkpoint(tmp_path, family))
    embeddings = tensors["model.embed_tokens.weight"]
    embeddings[:, 0], embeddings[BAD] = 0, torch.eye(64)[0]
    tensors["model.layers.0.self_attn.k_proj.weight"][:, 0] = 5000
    tensors["model.layers.0.self_attn.q_proj.weight"] *= 10
    write_tensors(tmp_path, tensors)
    batcher = load(tmp_path, dtype="float16", max_batch_tokens=128)
    by_itself = finish(batcher, clean := CLEAN[0]._replace(use_prefix_cache=False))[clean.id]
    assert finish(batcher, Request("huge", [BAD] * 4, 5), clean)[clean.id] == by_itself != [BAD_LOGITS]


def _serve_beside_nan(folder, on_gpu, limits):
    batcher = load(folder, own_gpu() if on_gpu else "cpu", **limits)
    clean = [request._replace(max_tokens=12) for request in CLEAN]
    return serve_requests(batcher, [*clean, Request("bad", [*PREFIX, BAD], 3), CLEAN[0]._replace(id="later")])[0]


@pytest.mark.parametrize(
    ("ranks", "on_gpu", "limits"),
    [(2, False, {}), pytest.param(1, True, {"enable_cuda_graph": True}, marks=pytest.mark.gpu)],
    ids=["two ranks", "graphs"],
)
def test_nan_stays_in_its_request_through_the_experts(tmp_path, ranks, on_gpu, limits):
    folder = overflowing(tmp_path, "qwen3_moe", torch.float16)
    answers = run_ranks(ranks, _serve_beside_nan, folder, on_gpu, limits, deadline_s=240)[0]
    assert [BAD_LOGITS in answer for answer in answers] == [False, False, True, False]


def test_a_request_that_declines_the_prefix_cache_neither_reads_nor_fills_it(checkpoint):
    batcher, shared = load(checkpoint), CLEAN[0]
    private, computed = shared._replace(use_prefix_cache=False), []
    batcher._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    for request in (private, shared, private, shared):
        finish(batcher, request._replace(max_tokens=2))
    assert computed[::2] == [50, 50, 50, 2]


def test_under_longrope_the_context_ends_where_the_factors_would_change(tmp_path):
    stock, batcher = stock_model(small_checkpoint(tmp_path, "mixtral", **LONGROPE)), load(tmp_path)
    requests = [Request("longest", [7] * 60, 4), *CLEAN]
    assert batcher.max_model_len == 64
    assert finish(batcher, *requests) == {request.id: alone(stock, request) for request in requests}


@pytest.mark.parametrize("is_phi", [False, True])
def test_with_a_longer_context_every_request_has_the_long_factors(tmp_path, is_phi):
    rope = LONGROPE["rope_parameters"] | ({"short_mscale": 1.0, "long_mscale": 2.0} if is_phi else {})
    config = small_config("mixtral", **LONGROPE).to_diff_dict() | {"model_type": "phimoe" if is_phi else "mixtral"}
    config = AutoConfig.for_model(**config | {"rope_parameters": rope})
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    batcher = load(tmp_path, max_model_len=200)
    # Transformers' Phi-MoE changes only its scale with the length.
    edit_config(tmp_path, rope_parameters=rope | ({"short_mscale": 2.0} if is_phi else {"short_factor": [8.0] * 8}))
    stock, long = stock_model(tmp_path), Request("long", PREFIX * 3, 9)
    for requests in (CLEAN, [long, *CLEAN]):
        assert finish(batcher, *requests) == {request.id: alone(stock, request) for request in requests}
