import pytest
import torch
import transformers

from rtp_llm_mori.serve.batcher import BatchLimits
from rtp_llm_mori.serve.messages import Request
from tests.ranks import own_gpu, run_ranks
from tests.serve.engines import alone, load, mixed_requests, serve_requests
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


def finish(batcher):
    tokens = {}
    for _ in range(2000):
        if not (outputs := batcher.step()) and not batcher._requests:
            return tokens
        for output in outputs:
            tokens.setdefault(output.id, []).append(output.error or output.token)
    pytest.fail("the scheduler is stuck")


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
    answers, table = serve_requests(batcher, requests)
    assert answers == [alone(stock, request) for request in requests]
    assert sum(table.expert_tokens) == routed_pairs(requests, answers)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_request_may_fill_the_context(tmp_path, family):
    batcher = load(small_checkpoint(tmp_path, family), kv_cache_tokens=768, max_batch_tokens=256)
    assert 256 <= batcher.max_model_len < 2048
    batcher.add(Request("long", [7] * (batcher.max_model_len - 3), 3, ignore_eos=True))
    assert [type(token) for token in finish(batcher)["long"]] == [int] * 3


def test_a_cached_prefix_changes_no_token(checkpoint):
    batcher, stock = load(checkpoint, max_batch_tokens=256), stock_model(checkpoint)
    for ending in (1, 2):
        request = Request("", [*range(EOS), 9, ending], 4, temperature=1)
        batcher.expert_load.take()
        batcher.add(request)
        assert finish(batcher) == {"": alone(stock, request)}
    assert sum(batcher.expert_load.take()) < 10 * PAIRS_PER_TOKEN, "the prefix was computed again"


def crowded(checkpoint):
    """Three prompts that fill the cache, so that their answers cannot all grow."""
    batcher = load(checkpoint, kv_cache_tokens=80, max_batch_tokens=128)
    requests = [Request(str(n), [n] * 26, 12, temperature=1, seed=n, ignore_eos=True) for n in range(3)]
    for request in requests:
        batcher.add(request)
    return batcher, requests


def test_eviction_changes_no_token(checkpoint):
    (batcher, requests), stock = crowded(checkpoint), stock_model(checkpoint)
    assert finish(batcher) == {request.id: alone(stock, request) for request in requests}
    assert sum(batcher.expert_load.take()) > routed_pairs(requests, [[0] * 12] * 3), "nothing was computed twice"


def test_evicted_requests_resume_when_the_running_ones_are_cancelled(checkpoint):
    batcher, _ = crowded(checkpoint)
    scheduler = batcher._processor.scheduler
    assert any(batcher.step() and scheduler.block_new_requests for _ in range(12))
    evicted = set(scheduler.waiting_requests)
    for running in list(scheduler.active_requests):
        batcher.cancel(running)
    assert set(finish(batcher)) == evicted != set()


def test_the_end_of_text_stops_a_request_unless_it_is_ignored(checkpoint):
    batcher = load(checkpoint)
    [first] = alone(stock_model(checkpoint), Request("", [1, 2], 1))
    batcher._model.generation_config.eos_token_id = [EOS, first]
    batcher.add(Request("stops", [1, 2], 1))
    batcher.add(Request("goes on", [1, 2], 2, ignore_eos=True))
    ends = [(output.id, output.finish_reason) for output in batcher.step() + batcher.step()]
    assert ends == [("stops", "stop"), ("goes on", None), ("goes on", "length")]


def test_nan_logits_fail_the_request(tmp_path):
    tensors = read_tensors(small_checkpoint(tmp_path, "mixtral"))
    tensors["lm_head.weight"][5] = torch.nan
    write_tensors(tmp_path, tensors)
    answers, table = serve_requests(load(tmp_path), mixed_requests(2))
    assert all(len(answer) == 1 and "NaN" in answer[0] for answer in answers)
    assert table.open_requests == [0]


def _serve_on_gpu(folder, requests, limits):
    device = own_gpu()
    answers, table = serve_requests(load(folder, device, **limits), requests)
    if table is None:
        return None
    stock = stock_model(folder).to(device)
    return answers, [alone(stock, request) for request in requests], table.generated_tokens, sum(table.expert_tokens)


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
