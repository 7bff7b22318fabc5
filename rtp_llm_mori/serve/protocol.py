"""The request bodies that are honoured. Anything else is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

Count = Annotated[int, Field(ge=1)]
Parsed = TypeVar("Parsed", bound=BaseModel)


class ApiError(Exception):
    """An error response in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    # Features that we lack, with the values that do not ask for them. Clients send these unprompted.
    unused: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # True equals 1 and False equals 0, but `logprobs: 0` asks for more than `logprobs: false`.
        return {
            name: value
            for name, value in given.items()
            if value is not None
            and not any(value == idle and (value is False) == (idle is False) for idle in cls.unused.get(name, ()))
        }


class StreamOptions(_Object):
    unused: ClassVar[dict[str, list[Any]]] = {"include_obfuscation": [False]}
    include_usage: bool = False


class BaseRequest(_Object):
    unused: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "logprobs": [False],
        "top_logprobs": [0],
        "logit_bias": [{}],
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "repetition_penalty": [1],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [False, True],
        "service_tier": ["auto", "default"],
        "store": [False],
        "metadata": [{}],
    }
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label, which asks for nothing

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(BaseRequest):
    prompt: Any
    max_tokens: Count | None = 16

    @field_validator("prompt")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> str | list[int]:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            return prompt
        raise ValueError("pass one string or one list of token ids, and a request for each prompt")


class Message(_Object):
    unused: ClassVar[dict[str, list[Any]]] = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("only parts of type text are supported")
        return "".join(map(str, texts))

    def for_template(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatCompletionRequest(BaseRequest):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> "ChatCompletionRequest":
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; pass one of them")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


def parse(kind: type[Parsed], raw: bytes) -> Parsed:
    try:
        given = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported; leave it out", param, "unsupported_parameter") from None
        raise ApiError(400, f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param) from None
