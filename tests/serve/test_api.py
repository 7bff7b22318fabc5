"""The HTTP frontend over a real engine of one rank, in this process."""

import threading

import pytest

pytest.importorskip("fastapi")

from transformers import GenerationConfig

from rtp_llm_mori.serve.app import make_app
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.messages import Request
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.protocol import ApiError, ChatCompletionRequest, CompletionRequest
from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.serve.server import bind, serving
from tests.serve.clients import KEY, Client, openai, wait_until
from tests.serve.engines import alone, load
from tests.transformers_host.checkpoints import VOCABULARY, byte_tokenizer, stock_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
TOKENIZER = byte_tokenizer()
MAX_REQUESTS, MAX_BODY = 3, 20000
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def client(checkpoint):
    batcher, table = load(checkpoint), RequestTable(1, 8, MAX_REQUESTS)
    model = ServedModel("org/small", TOKENIZER, GenerationConfig(), VOCABULARY, batcher.max_model_len)
    engine = threading.Thread(target=run_engine, args=(batcher, table, threading.Event()), daemon=True)
    with serving(make_app(model, table, KEY, MAX_BODY), bind("127.0.0.1", 0)) as url:
        engine.start()
        yield Client(url, model.name)
        table.fail("the tests are over")
    engine.join()


def expected_text(checkpoint, prompt, count):
    tokens = alone(stock_model(checkpoint), Request("", TOKENIZER.encode(prompt), count))
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("prompt", ["Once", ["Once"], TOKENIZER.encode("Once"), [TOKENIZER.encode("Once")]])
def test_a_completion_is_the_models_own(client, checkpoint, prompt):
    reply = client.complete(prompt)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected_text(checkpoint, "Once", 16), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 16, 20)


def test_a_chat_goes_through_the_template_whole_or_streamed(client, checkpoint):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    chat = {"messages": [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]}
    whole = client.chat(**chat, max_completion_tokens=20)
    *chunks, last = client.chat(**chat, max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == expected_text(checkpoint, "<system>Hi<user>Hello<assistant>", 20)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage) == ([], whole.usage)
    assert client.raw(CHAT, HELLO | {"stream": True})[1].endswith("\n\ndata: [DONE]\n\n")


def test_a_stop_string_across_tokens_ends_the_text_and_the_work(client):
    sampled = {"temperature": 2, "seed": 1, "extra_body": {"ignore_eos": True}}
    text = client.complete(max_tokens=30, **sampled).choices[0].text
    stop = text[10:13]
    chunks = list(client.complete(max_tokens=4000, stop=stop, stream=True, **sampled))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert client.metric("open_requests") == 0


def test_only_a_seed_makes_sampling_repeat(client):
    texts = [client.complete(temperature=2, seed=seed).choices[0].text for seed in (5, 5, 6, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_harmless_defaults_pass(client):
    idle = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "tools": [], "logit_bias": None, "user": "someone"}
    assert client.raw(CHAT, HELLO | idle | {"response_format": {"type": "text"}, "stop": None})[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, HELLO | {"n": 2}, "n"),
        (CHAT, HELLO | {"logprobs": True}, "logprobs"),
        (CHAT, HELLO | {"presence_penalty": 0.5}, "presence_penalty"),
        (CHAT, HELLO | {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, HELLO | {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, HELLO | {"temprature": 1}, "temprature"),
        (CHAT, HELLO | {"temperature": -1}, "temperature"),
        (CHAT, HELLO | {"max_tokens": 0}, "max_tokens"),
        (CHAT, HELLO | {"max_tokens": True}, "max_tokens"),
        (CHAT, HELLO | {"max_completion_tokens": 3}, None),
        (CHAT, HELLO | {"stop": [""]}, "stop.0"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role"),
        (TEXT, {"prompt": "a", "logprobs": 0}, "logprobs"),
        (TEXT, {"prompt": ["a", "b"]}, "prompt"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [VOCABULARY]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": "a" * 5000}, "prompt"),
        (TEXT, {"prompt": "a", "max_tokens": 10**30}, "prompt"),
        (TEXT, {}, "prompt"),
        (TEXT, b'{"prompt": "\\ud800"}', None),
        (TEXT, b'{"prompt": "a", "top_p": NaN}', None),
        (TEXT, b"[" * 9999, None),
        (TEXT, b"[]", None),
        (TEXT, b"\xff", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_honoured_is_a_400_that_names_it(client, path, body, param):
    status, reply = client.raw(path, body)
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param)


def test_models_are_listed_and_others_are_not_found(client):
    assert [model.id for model in client.api.models.list()] == [client.api.models.retrieve("org/small").id]
    assert client.raw(CHAT, HELLO | {"model": "other"})[1]["error"]["code"] == "model_not_found"
    status, reply = client.raw("/v1/embeddings", {})
    assert (status, reply["error"]["message"]) == (404, "Not Found")


@pytest.mark.parametrize("header", ["", "Bearer ", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer clé"])
def test_everything_but_health_needs_the_key(client, header):
    requests = [(CHAT, HELLO), (TEXT, b"{"), ("/v1/models", None), ("/metrics", None), ("/health", None)]
    assert [client.raw(*request, {"Authorization": header})[0] for request in requests] == [401] * 4 + [200]


def test_an_oversized_body_is_refused_unread_or_in_chunks(client):
    promise = {"Authorization": f"Bearer {KEY}", "Content-Length": str(10**12)}
    assert client.raw(TEXT, b"", promise)[0] == client.raw(TEXT, iter([b" " * MAX_BODY, b"{}"]))[0] == 413


def test_a_full_queue_refuses_and_a_disconnect_frees_a_slot(client):
    before = client.metric("requests_total", outcome="disconnect")
    connections = [client.endless() for _ in range(MAX_REQUESTS - 1)]
    connections.append(client.send(TEXT, {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}))
    wait_until(lambda: client.metric("open_requests") == MAX_REQUESTS)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        client.complete()
    for connection in connections:
        connection.close()
    wait_until(lambda: client.metric("requests_total", outcome="disconnect") == before + MAX_REQUESTS)
    client.complete(max_tokens=1)
    pairs = client.metric("expert_tokens_total")
    client.complete([1], max_tokens=3)
    assert client.metric("expert_tokens_total") == pairs + 3 * 4, "the cancelled requests are still running"


def test_sampling_defaults_to_what_the_model_recommends():
    model = ServedModel("m", TOKENIZER, GenerationConfig(do_sample=True, temperature=0.6, top_k=20), VOCABULARY, 99)
    request = model.make_request(CompletionRequest(prompt="a", top_k=-1, top_p=0.5))
    assert (request.temperature, request.top_p, request.top_k) == (0.6, 0.5, 0)


@pytest.mark.parametrize(("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('odd') }}", "odd")])
def test_a_chat_that_the_model_cannot_take_is_refused(template, cause):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ApiError, match=cause):
        ServedModel("m", tokenizer, GenerationConfig(), VOCABULARY, 99).make_request(ChatCompletionRequest(**HELLO))
