"""What passes between the HTTP frontend and the ranks. All are tuples, which travel as JSON lists."""

from collections.abc import Sequence
from typing import NamedTuple

# A token's id and log probability, and then those of the likeliest tokens in its place.
Logprobs = Sequence[tuple[int, float]]


class Request(NamedTuple):
    """One prompt, as a rank sees it."""

    id: str
    prompt: list[int]
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0  # 0 keeps all
    seed: int = 0
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each one
    prompt_logprobs: bool = False
    use_prefix_cache: bool = True


class StepOutput(NamedTuple):
    """A request's next token, or its failure."""

    id: str
    token: int | None = None
    finish_reason: str | None = None  # "stop" or "length", with the last token
    error: str | None = None
    logprobs: Logprobs = ()
    prompt_logprobs: Sequence[Logprobs] = ()  # with the first token, for all of the prompt's but its first

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


class StepInput(NamedTuple):
    """What rank 0 tells the ranks before a step."""

    new_requests: list[tuple[int, Request]]  # each with its rank
    cancelled: list[tuple[int, str]]
    stop: bool
