"""Ways to talk to a server that a test has started."""

import json
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

openai = pytest.importorskip("openai")
parser = pytest.importorskip("prometheus_client.parser")

KEY = "test-key"


class Client:
    def __init__(self, url, model):
        self.url, self.model = url, str(model)
        self.api = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=60)

    def complete(self, prompt="Once", **options):
        return self.api.completions.create(model=self.model, prompt=prompt, **{"temperature": 0} | options)

    def chat(self, text="Hello", **options):
        options = {"temperature": 0, "messages": [{"role": "user", "content": text}]} | options
        return self.api.chat.completions.create(model=self.model, **options)

    def endless(self, tokens=4000):
        """A stream that is under way."""
        stream = self.complete(max_tokens=tokens, stream=True, temperature=2, extra_body={"ignore_eos": True})
        next(stream)
        return stream

    def send(self, path, body=None, headers=None):
        """The connection, with the response unread."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def raw(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if text.startswith("{") else text

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = parser.text_string_to_metric_families(self.raw("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"rtp_llm_mori_{name}" and labels.items() <= s.labels.items())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value
