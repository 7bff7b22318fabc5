"""`rtp-llm-mori serve` as real processes."""

import random
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from tokenizers import decoders

from rtp_llm_mori.cli.main import main
from rtp_llm_mori.cli.serve import KEY_VARIABLE
from rtp_llm_mori.serve.messages import Request
from tests.commands import Command, all_end
from tests.serve.clients import KEY, Client, openai, wait_until
from tests.serve.engines import alone
from tests.transformers_host.checkpoints import byte_tokenizer, small_checkpoint, stock_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
TIMEOUT_S = 4
ADDRESS = re.compile(r" at (http\S+)\n")


@pytest.fixture(scope="module")
def spelled(checkpoint, tmp_path_factory):
    """Every token decodes to a letter of its own, so equal texts mean equal tokens."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("spelled") / "model")
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    tokenizer.save_pretrained(folder)
    return folder


class Server:
    def __init__(self, command, model):
        self.command = command
        command.until(ADDRESS.search)
        self.process = psutil.Process(command.process.pid)
        self.client = Client(ADDRESS.search(command.log)[1], model)
        self.ranks = sorted(self.process.children(), key=lambda rank: rank.pid)

    def status(self):
        result = self.command.finish()
        assert all_end(self.ranks) and "Traceback" not in result.err, result.err
        return result.status


@contextmanager
def started(model, *flags):
    command = Command("serve", "--model", model, "--device", "cpu", "--port", 0, *flags, **{KEY_VARIABLE: KEY})
    try:
        yield Server(command, model)
    finally:
        command.process.kill()  # its ranks end with it


def ask(client, number):
    """Chat or not, streamed or not, greedy or sampled, and long enough at times for several chunks."""
    draw = random.Random(number)
    prompt = "".join(draw.choices("abc défg", k=draw.choice([1, 5, 20, 40, 120])))
    options = {"max_tokens": draw.randint(1, 8), "stop": draw.choice([None, list("aeiou")]), "seed": number}
    options |= draw.choice([{}, {"temperature": 1}, {"temperature": 0.8, "top_p": 0.7}, {"extra_body": {"top_k": 9}}])
    if number % 3 == 0:
        return client.chat(prompt, **options).choices[0].message.content
    if number % 3 == 1:
        return client.complete(prompt, **options).choices[0].text
    return "".join(chunk.choices[0].delta.content for chunk in client.chat(prompt, stream=True, **options))


def test_two_ranks_answer_a_crowd_as_they_answer_one_then_rest_then_drain(spelled):
    flags = ("--ep_size", "2", "--max_batch_tokens", "96", "--max_tokens_per_rank", "64", f"--timeout_s={TIMEOUT_S}")
    with started(spelled, *flags) as server, ThreadPoolExecutor(16) as crowd:
        client, ranks = server.client, server.ranks
        assert client.url.startswith("http://127.0.0.1:")
        assert client.raw("/v1/models", headers={})[0] == 401
        together = list(crowd.map(ask, [client] * 200, range(200)))
        assert min(client.metric("generated_tokens_total", rank=str(rank)) for rank in (0, 1)) > 200
        memory = [rank.memory_info().rss for rank in ranks]
        assert together == [ask(client, number) for number in range(200)]
        assert len(set(together)) > 150
        assert all(rank.memory_info().rss - before < 8 * 2**20 for rank, before in zip(ranks, memory, strict=True))
        assert client.metric("time_to_first_token_seconds_count") == client.metric("requests_total") == 400

        busy = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
        time.sleep(TIMEOUT_S + 0.5)
        assert sum(sum(rank.cpu_times()[:2]) for rank in ranks) - busy < 0.1 * TIMEOUT_S

        for layer in "01":
            by_expert = [client.metric("expert_tokens_total", layer=layer, expert=str(it)) for it in range(8)]
            by_rank = [client.metric("rank_tokens_total", layer=layer, rank=rank) for rank in "01"]
            assert by_rank == [sum(by_expert[:4]), sum(by_expert[4:])] and min(by_rank) > 0
            assert client.metric("imbalance", layer=layer) == pytest.approx(2 * max(by_rank) / sum(by_rank), abs=0.05)

        streams = [client.endless(150) for _ in ranks]
        server.process.terminate()
        wait_until(lambda: client.raw("/health")[0] == 503)
        assert client.raw("/v1/completions", {"prompt": "late"})[0] == 503
        assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 2
        assert server.status() == 0


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stopped"])
def test_a_lost_rank_fails_open_requests_and_ends_the_server(spelled, blow):
    with started(spelled, "--ep_size", "2", f"--timeout_s={TIMEOUT_S}") as server:
        stream = server.client.endless()
        whole = server.client.send("/v1/completions", {"prompt": "a", "max_tokens": 4000, "ignore_eos": True})
        wait_until(lambda: server.client.metric("open_requests") == 2)
        server.ranks[1].send_signal(blow)
        with pytest.raises(openai.APIError, match="a rank died, or was silent"):
            list(stream)
        assert whole.getresponse().status == 500
        if blow == signal.SIGSTOP:
            server.ranks[1].kill()  # the launcher would, after its grace periods
        assert server.status() == 1


def test_ctrl_c_fails_open_requests_and_ends_at_once(spelled):
    with started(spelled) as server:
        stream = server.client.endless()
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the server has stopped"):
            list(stream)
        assert server.status() == 130


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--api_key", ""], "not empty"), (["--port", "70000"], "--port is 70000"), (["--max-requests=0"], "at least 1")],
)
def test_bad_flags_are_named(capsys, flags, cause):
    assert main(["serve", "--model", "unread", *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "files", "cause"),
    [
        (["--enable_cuda_graph"], {}, "needs one rank, a GPU"),
        (["--max_model_len", 8193], {}, "the model's context of 8192"),
        (["--max_model_len", 100, "--kv_cache_tokens", 32], {}, "raise --kv_cache_tokens"),
        (["--served_model_name", " "], {}, "not empty"),
        ([], {"tokenizer.json": "{"}, "cannot load the tokenizer"),
        ([], {"chat_template.jinja": "{% if %}"}, "chat template is broken on line 1"),
    ],
)
def test_flags_and_the_tokenizer_are_checked_before_the_weights(checkpoint, tmp_path, flags, files, cause):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = Command("serve", "--model", tmp_path, "--device", "cpu", "--port", 0, *flags).finish()
    assert done.status == 1 and cause in done.err and "Traceback" not in done.err, done.err


def test_the_log_has_a_line_for_each_thing_that_happens(checkpoint):
    with started(checkpoint, "--served_model_name", "small", "--max_model_len", 20) as server:
        assert server.client.raw("/v1/completions", {"model": "small", "prompt": "a" * 5})[0] == 400
        server.process.terminate()
        lines = server.command.finish().err.splitlines()
    said = ["starting", "TorchExperts", "serving small, with a context of 20 ", "400 for POST", "shutting", "stopped"]
    assert len(lines) == len(said) and all(map(str.__contains__, lines, said)), lines


def test_an_answer_ends_at_the_tokenizers_end_token(tmp_path):
    folder, tokenizer = small_checkpoint(tmp_path, "mixtral"), byte_tokenizer()
    tokens = alone(stock_model(folder), Request("", tokenizer.encode("Once"), 1))
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(tokens[0])
    tokenizer.save_pretrained(folder)
    with started(folder) as server:
        reply = server.client.complete(byte_tokenizer().encode("Once"))
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)


def test_a_taken_port_is_named_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--model", "unread", "--device", "cpu", "--port", str(port)]) == 1
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err
