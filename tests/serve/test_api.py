"""The HTTP frontend over a real engine of one rank, in this process."""

import logging
import threading

import pytest
import torch

pytest.importorskip("fastapi")

from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig

from rtp_llm_mori.serve.app import make_app
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.messages import Request
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.protocol import ApiError, ChatCompletionRequest, CompletionRequest
from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.serve.server import bind, serving
from rtp_llm_mori.serve.vocabulary import Vocabulary
from tests.serve.clients import KEY, Client, openai, wait_until
from tests.serve.engines import alone, load
from tests.transformers_host.checkpoints import EOS, VOCABULARY, byte_tokenizer, stock_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
TOKENIZER = byte_tokenizer()
MAX_REQUESTS, MAX_BODY = 3, 20000
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


def served(tokenizer=TOKENIZER, max_model_len=99, **settings):
    names = ["org/small", "alias"]
    return ServedModel(names, Vocabulary(tokenizer), GenerationConfig(**settings), [EOS], VOCABULARY, max_model_len)


@pytest.fixture(scope="module")
def batcher(checkpoint):
    return load(checkpoint)


@pytest.fixture(scope="module")
def client(batcher):
    table = RequestTable(1, MAX_REQUESTS)
    model = served(max_model_len=batcher.max_model_len)
    engine = threading.Thread(target=run_engine, args=(batcher, table, threading.Event()), daemon=True)
    with serving(make_app(model, table, batcher.load, KEY, MAX_BODY), bind("127.0.0.1", 0)) as url:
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
    assert whole.choices[0].message.content == expected_text(checkpoint, "<system>Hi<user>Hel\nlo<assistant>", 20)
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


def test_each_prompt_of_a_batch_gets_its_own_choice_whole_or_streamed(client, checkpoint):
    prompts = ["Once", "A longer one", "x"]
    expected = [expected_text(checkpoint, prompt, 5) for prompt in prompts]
    reply = client.complete(list(map(TOKENIZER.encode, prompts)), max_tokens=5)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (17, 15)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(client.complete(prompts, max_tokens=5, stream=True, stream_options=options))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(it.text for it in choices if it.index == index) for index in range(3)] == expected
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 15


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt(client, checkpoint, max_tokens, as_ids):
    tokens = TOKENIZER.encode("aé b")
    expected = stock_model(checkpoint)(torch.tensor([tokens])).logits[0].log_softmax(1).detach()
    reply = client.complete(tokens if as_ids else "aé b", echo=True, logprobs=3, max_tokens=max_tokens)
    text, found = reply.choices[0].text, reply.choices[0].logprobs
    assert (text[:4], len(text), reply.usage.completion_tokens) == ("aé b", 4 + max_tokens, max_tokens)
    assert found.tokens[:5] == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert found.text_offset == [0, 1, 1, 2, 3, 4][: 5 + max_tokens]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    following = [*tokens[1:], int(expected[-1].argmax())][: 4 + max_tokens]
    assert found.token_logprobs[1:] == pytest.approx([float(expected[it]) for it in enumerate(following)], abs=1e-4)
    for top, row in zip(found.top_logprobs[1:], expected, strict=False):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_a_chats_logprobs_spell_its_answer_whole_or_streamed(client):
    options = {"max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    whole = client.chat(**options).choices[0]
    entries = whole.logprobs.content
    assert b"".join(bytes(it.bytes) for it in entries).decode(errors="replace") == whole.message.content
    assert all(it.logprob == it.top_logprobs[0].logprob > it.top_logprobs[1].logprob for it in entries)
    _, *chunks = client.chat(**options, stream=True)
    assert [it.token for chunk in chunks for it in chunk.choices[0].logprobs.content] == [it.token for it in entries]


def test_stop_token_ids_end_the_answer_unshown_and_min_tokens_defers_a_stop_string(client, checkpoint):
    tokens = alone(stock_model(checkpoint), Request("", TOKENIZER.encode("Once"), 6))
    choice = client.complete(extra_body={"stop_token_ids": [tokens[3]], "ignore_eos": True}).choices[0]
    assert (choice.text, choice.finish_reason) == (TOKENIZER.decode(tokens[: tokens.index(tokens[3])]), "stop")
    stops = list(set(client.complete().choices[0].text))
    assert client.complete(stop=stops).usage.completion_tokens < 6
    assert client.complete(stop=stops, extra_body={"min_tokens": 6}).usage.completion_tokens > 6


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_object"}},
        {"guided_regex": "a+"},
        {"messages": [{"role": "tool", "content": "4", "tool_call_id": "1"}]},
    ],
)
def test_tools_and_grammars_point_to_the_engines_that_have_them(client, fields):
    assert "vLLM or SGLang" in client.raw(CHAT, HELLO | fields)[1]["error"]["message"]


def test_a_refusal_is_logged_on_one_short_line(client, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rtp_llm_mori.serve.app"), "handlers", [caplog.handler])
    client.raw(CHAT, HELLO | {"a\nb\x1b" + "c" * 999: 1})
    line = caplog.messages[-1]
    assert line.startswith(f"400 for POST {CHAT}: a\\nb\\x1bccc") and len(line) < 400


def test_a_decoder_that_fails_ends_all_of_the_requests_prompts(client, monkeypatch):
    monkeypatch.setattr("rtp_llm_mori.serve.detokenizer.Detokenizer.push", lambda *_: 1 / 0)
    status, reply = client.raw(TEXT, {"prompt": ["a", "b"], "max_tokens": 4000})
    assert status == 500 and "could not be decoded" in reply["error"]["message"]
    assert client.metric("open_requests") == 0


def test_only_a_seed_makes_sampling_repeat(client):
    texts = [client.complete(temperature=2, seed=seed).choices[0].text for seed in (5, 5, 6, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_harmless_defaults_pass(client):
    idle = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "tools": [], "logit_bias": None, "user": "someone"}
    idle |= {"metadata": {"run": "1"}, "store": True, "prompt_cache_key": "k", "min_p": 0.0, "cache_salt": "s"}
    assert client.raw(CHAT, HELLO | idle | {"response_format": {"type": "text"}, "stop": None})[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, HELLO | {"n": 2}, "n"),
        (CHAT, HELLO | {"top_logprobs": 2}, None),
        (CHAT, HELLO | {"min_p": 0.1}, "min_p"),
        (CHAT, HELLO | {"min_tokens": 3}, "min_tokens"),
        (CHAT, HELLO | {"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "messages"),
        (CHAT, HELLO | {"chat_template_kwargs": {"messages": []}}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0"),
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
        (TEXT, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (TEXT, {"prompt": ["a"] * (MAX_REQUESTS + 1)}, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, "prompt"),
        (TEXT, {"prompt": ["a", ""]}, "prompt"),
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
    assert [model.id for model in client.api.models.list()] == [client.api.models.retrieve("org/small").id, "alias"]
    assert client.raw(CHAT, HELLO | {"model": "alias"})[1]["model"] == "alias"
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


def test_a_full_queue_refuses_and_a_disconnect_frees_a_slot(client, batcher):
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
    assert not batcher._requests, "the cancelled requests are still running"


def test_sampling_defaults_to_what_the_model_recommends():
    model = served(do_sample=True, temperature=0.6, top_k=20)
    request = model.make_choices(CompletionRequest(prompt="a", top_k=-1, top_p=0.5))[0].request
    assert (request.temperature, request.top_p, request.top_k) == (0.6, 0.5, 0)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "Hello,,>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "Hello,False,>"),
        ({"reasoning_effort": "low"}, "Hello,True,low>"),
        ({"add_generation_prompt": False}, "Hello,,"),
        ({"add_special_tokens": True}, "<eos>Hello,,>"),
        ({"messages": [{"role": "user", "content": "old", "type": "text"}]}, "old,,>"),
        ({"messages": [{"role": "user", "content": [{"type": "input_text", "text": "1"}, "2"]}]}, "1\n2,,>"),
        ({"messages": [{"role": "assistant", "content": None, "reasoning": "hm", "refusal": None}]}, "hm,,>"),
        ({"messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True}, "So"),
    ],
)
def test_a_chats_fields_reach_the_template(fields, prompt):
    tokenizer = tokenizer_with_bos()
    tokenizer.chat_template = (
        "{% for it in messages %}{{ it.reasoning_content }}{{ it.content }}{% endfor %}"
        ",{{ enable_thinking }},{{ reasoning_effort }}{{ '>' if add_generation_prompt }}"
    )
    [choice] = served(tokenizer).make_choices(ChatCompletionRequest(**HELLO | fields))
    assert tokenizer.decode(choice.request.prompt) == prompt


def tokenizer_with_bos():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<eos> $A", special_tokens=[("<eos>", EOS)])
    return tokenizer


def test_a_completion_gets_special_tokens_unless_it_declines():
    model = served(tokenizer_with_bos())
    bodies = [CompletionRequest(prompt="a"), CompletionRequest(prompt="a", add_special_tokens=False)]
    assert [model.make_choices(body)[0].request.prompt[:-1] for body in bodies] == [[EOS], []]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt_is_refused_after_tokenising_little_of_it(monkeypatch, is_chat):
    tokenizer, text, lengths = byte_tokenizer(), "word " * 400_000, []
    model, encode = served(tokenizer, 10_000), tokenizer._encode_plus
    monkeypatch.setattr(tokenizer, "_encode_plus", lambda text, **how: lengths.append(len(text)) or encode(text, **how))
    messages = [{"role": "user", "content": text}]
    with pytest.raises(ApiError) as refused:
        model.make_choices(ChatCompletionRequest(messages=messages) if is_chat else CompletionRequest(prompt=text))
    assert refused.value.body["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(lengths) < 20_000


def test_a_long_prompt_that_just_fits_is_taken_though_its_parts_have_more_tokens():
    [choice] = served(max_model_len=10_001).make_choices(CompletionRequest(prompt="<eos>" * 10_000, max_tokens=1))
    assert choice.request.prompt == [EOS] * 10_000


@pytest.mark.parametrize(("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('odd') }}", "odd")])
def test_a_chat_that_the_model_cannot_take_is_refused(template, cause):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ApiError, match=cause):
        served(tokenizer).make_choices(ChatCompletionRequest(**HELLO))
