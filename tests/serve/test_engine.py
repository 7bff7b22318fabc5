import pytest
import torch
import transformers

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.serve.batcher import Batcher
from rtp_llm_mori.serve.limits import BatchLimits
from rtp_llm_mori.serve.messages import Request
from tests.ranks import own_gpu, run_ranks
from tests.serve.engines import alone, finish, load, mixed_requests, outputs_of, serve_requests
from tests.transformers_host.checkpoints import (
    EOS,
    read_tensors,
    small_checkpoint,
    stock_model,
    write_tensors,
)

PAIRS_PER_TOKEN = 4  # two layers, two experts each
CACHES_LATENTS = hasattr(transformers.ContinuousBatchingConfig, "page_size")


def routed_pairs(requests, answers):
    """An answer's last token never enters the model."""
    return PAIRS_PER_TOKEN * sum(len(o.prompt) + len(answer) - 1 for o, answer in zip(requests, answers, strict=True))


@pytest.mark.parametrize(
    "family",
    [
        "granitemoe",
        "mixtral",
        "gpt_oss",
        pytest.param("deepseek_v3", marks=pytest.mark.skipif(not CACHES_LATENTS, reason="needs a newer Transformers")),
    ],
)
def test_batched_requests_give_the_tokens_of_stock_transformers(tmp_path, family):
    requests, stock = mixed_requests(8), stock_model(small_checkpoint(tmp_path, family))
    assert serve_requests(load(tmp_path), requests)[0] == [alone(stock, request) for request in requests]


def test_a_model_that_the_scheduler_cannot_run_is_refused_at_start(tmp_path):
    with pytest.raises(ValueError, match="continuous batching cannot run this Qwen3_5Moe"):
        load(small_checkpoint(tmp_path, "qwen3_5_moe_text"))


def test_a_cache_that_cannot_fit_is_blamed_on_its_flag(checkpoint):
    with pytest.raises(ValueError, match=r"do not fit .* lower --kv_cache_tokens"):
        load(checkpoint, kv_cache_tokens=2**50)


def test_graphs_are_refused_where_they_cannot_work(checkpoint):
    with pytest.raises(ValueError, match="--enable_cuda_graph needs one rank, a GPU"):
        load(checkpoint, enable_cuda_graph=True)


def test_padding_for_graphs_changes_neither_tokens_nor_counts(checkpoint):
    requests, batcher, stock = mixed_requests(6), load(checkpoint, kv_cache_tokens=1024), stock_model(checkpoint)
    batcher._processor.model_runner.pad_inputs = True
    answers, _ = serve_requests(batcher, requests)
    assert answers == [alone(stock, request) for request in requests]
    assert batcher.load.by_expert.sum() == routed_pairs(requests, answers)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_request_may_fill_the_context(tmp_path, family):
    batcher = load(small_checkpoint(tmp_path, family), kv_cache_tokens=768, max_batch_tokens=256)
    assert 256 <= batcher.max_model_len < 2048
    batcher.add(Request("long", [7] * (batcher.max_model_len - 3), 3))
    assert [type(token) for token in finish(batcher)["long"]] == [int] * 3


def test_a_cached_prefix_changes_no_token(checkpoint):
    batcher, stock = load(checkpoint, max_batch_tokens=256), stock_model(checkpoint)
    for ending in (1, 2):
        request = Request("", [*range(EOS), 9, ending], 4, temperature=1)
        before = batcher.factory.expert_load().sum()
        batcher.add(request)
        assert finish(batcher) == {"": alone(stock, request)}
    assert batcher.factory.expert_load().sum() - before < 10 * PAIRS_PER_TOKEN, "the prefix was computed again"


def crowded(checkpoint):
    """Three prompts that fill the cache, so that their answers cannot all grow."""
    batcher = load(checkpoint, kv_cache_tokens=80, max_batch_tokens=128)
    requests = [Request(str(n), [n] * 26, 12, temperature=1, seed=n) for n in range(3)]
    for request in requests:
        batcher.add(request)
    return batcher, requests


def test_eviction_changes_no_token(checkpoint):
    (batcher, requests), stock = crowded(checkpoint), stock_model(checkpoint)
    assert finish(batcher) == {request.id: alone(stock, request) for request in requests}
    assert batcher.factory.expert_load().sum() > routed_pairs(requests, [[0] * 12] * 3), "nothing was computed twice"


def test_evicted_requests_resume_when_the_running_ones_are_cancelled(checkpoint):
    batcher, _ = crowded(checkpoint)
    scheduler = batcher._processor.scheduler
    assert any(batcher.step() and scheduler.block_new_requests for _ in range(12))
    evicted = set(scheduler.waiting_requests)
    for running in list(scheduler.active_requests):
        batcher.cancel(running)
    assert set(finish(batcher)) == evicted != set()


def test_a_stop_token_ends_a_request_but_not_before_min_tokens(checkpoint):
    batcher, prompt = load(checkpoint), [1, 2]
    first, second = stock_model(checkpoint)(torch.tensor([prompt])).logits[0, -1].topk(2).indices.tolist()
    batcher.add(Request("stops", prompt, 2, stop_token_ids=[EOS, first]))
    batcher.add(Request("goes on", prompt, 1))
    batcher.add(Request("too early", prompt, 1, stop_token_ids=[first], min_tokens=1))
    ends = [(output.id, output.token, output.finish_reason) for output in batcher.step()]
    assert ends == [("stops", first, "stop"), ("goes on", first, "length"), ("too early", second, "length")]


def assert_stock_logprobs(stock, request, outputs, atol=1e-4):
    tokens = request.prompt + [output.token for output in outputs]
    expected = stock(torch.tensor([tokens[:-1]], device=stock.device)).logits[0].float().log_softmax(1).cpu()
    rows = [*outputs[0].prompt_logprobs, *(output.logprobs for output in outputs)]
    assert [row[0][0] for row in rows] == tokens[1:]
    ids, logprobs = torch.tensor(rows).unbind(2)
    torch.testing.assert_close(logprobs, expected.gather(1, ids.long()), atol=atol, rtol=0)
    torch.testing.assert_close(logprobs[:, 1:], expected.topk(request.logprobs).values, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "cache"),
    [("granitemoe", {"logits_scaling": 6.0}, 4096), ("gpt_oss", {}, 4096), ("mixtral", {}, 128)],
    ids=["scaled logits, cached prefixes", "sliding window", "evictions"],
)
def test_log_probabilities_are_the_models_own_for_prompts_read_in_parts(tmp_path, family, changes, cache):
    stock = stock_model(small_checkpoint(tmp_path, family, **changes))
    batcher = load(tmp_path, kv_cache_tokens=cache, max_batch_tokens=40)
    plain = mixed_requests(6)
    scored = [it._replace(id=f"scored {it.id}", logprobs=2, prompt_logprobs=True) for it in plain]
    answers = finish(batcher, *plain)
    for pair in zip(plain, scored, strict=True):
        for request in pair:
            batcher.add(request)
    outputs = outputs_of(batcher)
    for request, twin in zip(scored, plain, strict=True):
        assert_stock_logprobs(stock, request, outputs[request.id])
        assert [it.token for it in outputs[request.id]] == [it.token for it in outputs[twin.id]] == answers[twin.id]


def test_nan_logits_fail_the_request(tmp_path):
    tensors = read_tensors(small_checkpoint(tmp_path, "mixtral"))
    tensors["lm_head.weight"][5] = torch.nan
    write_tensors(tmp_path, tensors)
    answers, table = serve_requests(load(tmp_path), mixed_requests(2))
    assert all(len(answer) == 1 and "NaN" in answer[0] for answer in answers)
    assert table.open_requests == [0]


def _serve_while_experts_move(folder, requests):
    model = from_pretrained(folder, device="cpu", rebalance_steps=2, timeout_s=120)
    batcher = Batcher(model, BatchLimits(max_batch_tokens=256, kv_cache_tokens=4096))
    answers, load = serve_requests(batcher, requests)[0], batcher.load
    return answers, load.by_expert.tolist(), load.by_rank.tolist(), load.imbalance()


def test_experts_move_under_load_and_change_no_token(tmp_path):
    """With a gate of zeros, all tokens choose the same two experts."""
    tensors = read_tensors(small_checkpoint(tmp_path, "mixtral"))
    write_tensors(tmp_path, {name: it * 0 if name.endswith("gate.weight") else it for name, it in tensors.items()})
    requests, stock = mixed_requests(24, longest_prompt=400, longest_answer=4), stock_model(tmp_path)
    answers, by_expert, by_rank, imbalance = run_ranks(2, _serve_while_experts_move, tmp_path, requests)[0]
    assert answers == [alone(stock, request) for request in requests]
    assert sum(map(sum, by_expert)) == sum(map(sum, by_rank)) == routed_pairs(requests, answers)
    assert all(not any(row[:4]) or not any(row[4:]) for row in by_expert), "both began on one rank"
    assert min(map(min, by_rank)) > 0 and all(1 <= ratio < 2 for ratio in imbalance)


def _score_on_gpu(folder):
    device = own_gpu()
    batcher, request = load(folder, device, enable_cuda_graph=True), Request("", [*range(100)], 4, logprobs=2)
    batcher.add(request._replace(prompt_logprobs=True))
    with batcher.factory:
        assert_stock_logprobs(stock_model(folder).to(device), request, outputs_of(batcher)[""], atol=0.1)


@pytest.mark.gpu
def test_log_probabilities_on_a_gpu_with_graphs(tmp_path):
    folder = small_checkpoint(tmp_path, "qwen3_moe", torch.float16, num_experts=2)  # no routing to flip
    run_ranks(1, _score_on_gpu, folder, deadline_s=240)


def _serve_on_gpu(folder, requests, limits):
    device = own_gpu()
    answers, table = serve_requests(batcher := load(folder, device, **limits), requests)
    if table is None:
        return None
    stock = stock_model(folder).to(device)
    return (
        answers,
        [alone(stock, request) for request in requests],
        table.generated_tokens,
        int(batcher.load.by_expert.sum()),
    )


@pytest.mark.parametrize(
    ("ranks", "dtype", "limits"),
    [
        pytest.param(2, torch.float32, {}, marks=pytest.mark.gpu(2), id="two ranks"),
        pytest.param(1, torch.float32, vars(BatchLimits()), marks=pytest.mark.gpu, id="default cache"),
        # Graphs need Triton's experts, which take no float32.
        pytest.param(1, torch.float16, {"enable_cuda_graph": True}, marks=pytest.mark.gpu, id="graphs"),
    ],
)
def test_gpus_give_the_tokens_of_stock_transformers(tmp_path, ranks, dtype, limits):
    folder, requests = small_checkpoint(tmp_path, "qwen3_moe", dtype), mixed_requests(16)
    answers, expected, generated, pairs = run_ranks(ranks, _serve_on_gpu, folder, requests, limits, deadline_s=240)[0]
    differing = [(ours, theirs) for ours, theirs in zip(answers, expected, strict=True) if ours != theirs]
    assert len(differing) <= (4 if dtype == torch.float16 else 0), differing  # float16 may flip a near tie
    assert min(generated) > 0
    assert pairs == routed_pairs(requests, answers)
