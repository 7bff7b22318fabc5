"""One prompt's answer, as its tokens arrive."""

from collections.abc import Sequence
from typing import NamedTuple

from rtp_llm_mori.serve.messages import Logprobs, Request, StepOutput
from rtp_llm_mori.serve.output_text import OutputText


class ScoredToken(NamedTuple):
    id: int
    offset: int  # in the text
    logprobs: Logprobs  # empty for a prompt's first token


class Delta(NamedTuple):
    choice: int
    reasoning: str
    text: str
    tokens: Sequence[ScoredToken] | None  # if log probabilities were asked for
    finish_reason: str | None
    num_tokens: int  # generated for this delta


class Echo(NamedTuple):
    """The prompt, to be shown before the answer."""

    text: str
    offsets: Sequence[int]  # of its tokens
    is_all: bool  # max_tokens is 0; a rank still makes one token, which is dropped


class Choice:
    def __init__(self, index: int, request: Request, text: OutputText, echo: Echo | None) -> None:
        self.request = request
        self.num_tokens = 0
        self._index, self._text, self._echo = index, text, echo

    def push(self, output: StepOutput, token: int) -> Delta:
        echo, prefix, scored = self._echo, "", []
        if echo and not self.num_tokens:
            prefix = echo.text
            if self.request.prompt_logprobs:
                scored = list(map(ScoredToken, self.request.prompt, echo.offsets, [(), *output.prompt_logprobs]))
        wants_logprobs = self.request.logprobs is not None
        if echo and echo.is_all:
            return Delta(self._index, "", prefix, scored if wants_logprobs else None, "length", 0)
        scored.append(ScoredToken(token, (len(echo.text) if echo else 0) + self._text.length, output.logprobs))
        self.num_tokens += 1
        shown = None if output.finish_reason == "stop" else token
        reasoning, text = self._text.push(shown, output.is_last, may_stop=self.num_tokens > self.request.min_tokens)
        finish_reason = "stop" if self._text.is_stopped else output.finish_reason
        return Delta(self._index, reasoning, prefix + text, scored if wants_logprobs else None, finish_reason, 1)
