"""A random Granite through the Triton executor. Nothing is downloaded."""

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.hosts.transformers import EXPERTS_IMPLEMENTATION
from tests.ranks import own_gpu, run_ranks
from tests.transformers_host.checkpoints import (
    assert_similar_logits,
    random_tokens,
    round_experts_to_mxfp4,
    small_checkpoint,
    stock_model,
)
from tests.transformers_host.quantized import quantized_copy

SHAPE = {"dtype": torch.bfloat16, "hidden_size": 256, "intermediate_size": 128}


def assert_generates_like(model, stock, new_tokens, seed=0):
    """Stock scores the tokens that the model chose, so that one close call does not change all that follow."""
    prompt = random_tokens(4, 9 + seed, seed).to(model.device)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    ours = model.generate(prompt, do_sample=False, output_logits=True, return_dict_in_generate=True, **lengths)
    assert_similar_logits(torch.stack(ours.logits, 1), stock(ours.sequences).logits[:, -new_tokens - 1 : -1])


def check_generation(folder):
    device, rank = own_gpu(), dist.get_rank()
    stock = stock_model(folder).to(device)
    for quantize in (None, "mxfp4"):
        model = from_pretrained(folder, device=device, quantize=quantize, executor="triton", max_tokens_per_rank=16)
        with model.moe_factory:
            assert_generates_like(model, round_experts_to_mxfp4(stock) if quantize else stock, 6 + 3 * rank, rank)


@pytest.mark.parametrize("size", [pytest.param(n, id=f"ranks{n}", marks=pytest.mark.gpu(n)) for n in (1, 2)])
def test_granite_generates_in_bf16_and_mxfp4(tmp_path, size):
    run_ranks(size, check_generation, small_checkpoint(tmp_path, **SHAPE), deadline_s=280)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "layout"), [("gpt_oss", "gpt_oss_mxfp4"), ("mixtral", "fp8_block")])
def test_a_quantised_checkpoint_generates(tmp_path, family, layout):
    plain = small_checkpoint(tmp_path / "plain", family, **SHAPE)
    model = from_pretrained(quantized_copy(plain, tmp_path / "packed", layout), executor="triton")
    tokens = random_tokens(4, 16).cuda()
    assert_similar_logits(model(tokens).logits, stock_model(plain).cuda()(tokens).logits, tolerance=0.12)
    assert model.generate(tokens, min_new_tokens=3, max_new_tokens=3).shape == (4, 19)


@pytest.mark.gpu
def test_one_line_puts_a_stock_model_on_triton(tmp_path, monkeypatch):
    monkeypatch.setenv("RTP_LLM_MORI_EXECUTOR", "triton")
    folder = small_checkpoint(tmp_path, **SHAPE)
    model = stock_model(folder, experts_implementation=EXPERTS_IMPLEMENTATION).cuda()
    assert_generates_like(model, stock_model(folder).cuda(), 6)
    assert model.model.layers[0].block_sparse_moe.experts.moe.executor.name == "triton"


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_forward_pass_replays_with_other_tokens(tmp_path):
    model = from_pretrained(small_checkpoint(tmp_path, **SHAPE), executor="triton")
    tokens, causal = random_tokens(2, 8).cuda(), torch.ones(2, 1, 8, 8, dtype=torch.bool, device="cuda").tril()

    def forward():
        return model(tokens, attention_mask=causal, use_cache=False).logits

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward()
    tokens.copy_(random_tokens(2, 8, seed=1))
    graph.replay()
    torch.testing.assert_close(replayed, forward())
