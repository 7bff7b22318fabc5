"""What passes between the HTTP frontend and the ranks. All are tuples, which travel as JSON lists."""

from typing import NamedTuple


class Request(NamedTuple):
    """A request as a rank sees it."""

    id: str
    prompt: list[int]
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0  # 0 keeps all
    seed: int = 0
    ignore_eos: bool = False


class StepOutput(NamedTuple):
    """A request's next token, or its failure."""

    id: str
    token: int | None = None
    finish_reason: str | None = None  # "stop" or "length", with the last token
    error: str | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


class StepInput(NamedTuple):
    """What rank 0 tells the ranks before a step."""

    new_requests: list[tuple[int, Request]]  # each with its rank
    cancelled: list[tuple[int, str]]
    stop: bool
