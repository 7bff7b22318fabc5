"""Request bodies. A field that cannot change the answer is accepted; any other is honoured, or refused by name."""

# ruff: noqa: E402  # an old pydantic would fail at the imports, and not say why
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from rtp_llm_mori.utils.versions import require

require("pydantic", "2.8", "serve")

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

Count = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Parsed = TypeVar("Parsed", bound=BaseModel)
_TOOLS_AND_GRAMMARS = re.compile("tool|function|format|guided|structured|structural|grammar|schema|regex|ebnf")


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
    # Labels and hints, which cannot change an answer whatever their value.
    ignored: ClassVar[set[str]] = set()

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
            and name not in cls.ignored
            and not any(value == idle and (value is False) == (idle is False) for idle in cls.unused.get(name, ()))
        }


class StreamOptions(_Object):
    ignored: ClassVar[set[str]] = {"include_obfuscation"}
    include_usage: bool = False
    continuous_usage_stats: bool = False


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
        "min_p": [0],
        "bad_words": [[]],
        "use_beam_search": [False],
        "include_stop_str_in_output": [False],
        "no_stop_trim": [False],
        "return_token_ids": [False],
        "return_tokens_as_token_ids": [False],
        "spaces_between_special_tokens": [True],
        "include_reasoning": [True],
        "separate_reasoning": [True],
        "stream_reasoning": [True],
        "verbosity": ["medium"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
    }
    ignored: ClassVar[set[str]] = {
        *("user", "safety_identifier", "metadata", "store", "request_id", "rid", "service_tier", "priority"),
        *("prediction", "prompt_cache_key", "prompt_cache_retention"),
        *("parallel_tool_calls", "length_penalty", "early_stopping"),  # of tools and beams, which are refused
    }
    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=256)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(BaseRequest):
    prompt: Any  # a list of prompts, once it is validated
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopLogprobs | None = None

    @field_validator("prompt")
    @classmethod
    def _one_or_many_prompts(cls, given: Any) -> list[str | list[int]]:
        def is_prompt(it: Any) -> bool:
            return isinstance(it, str) or (isinstance(it, list) and all(type(token) is int for token in it))

        if is_prompt(given):
            return [given]
        if isinstance(given, list) and all(map(is_prompt, given)):
            return given
        raise ValueError("pass a string or a list of token ids, or a list of those")


class Message(_Object):
    # Some releases of lm-evaluation-harness give each message a type.
    unused: ClassVar[dict[str, list[Any]]] = {"tool_calls": [[]], "type": ["text", "message"]}
    ignored: ClassVar[set[str]] = {"annotations", "cache_control"}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        kinds = ("text", "input_text", "output_text")
        texts = [part.get("text") if isinstance(part, dict) and part.get("type") in kinds else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("only parts of type text are supported")
        return "\n".join(map(str, texts))

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self

    def for_template(self) -> dict[str, str]:
        message = {"role": "system" if self.role == "developer" else self.role, "content": self.content or ""}
        if self.name is not None:
            message["name"] = self.name
        if reasoning := self.reasoning or self.reasoning_content:
            message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)  # templates differ
        return message


class ChatCompletionRequest(BaseRequest):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @model_validator(mode="after")
    def _consistent(self) -> "ChatCompletionRequest":
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; pass one of them")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = next(iter(limits), None)
        return self

    def template_variables(self) -> dict[str, Any]:
        if (effort := self.reasoning_effort) is None:
            return self.chat_template_kwargs
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | self.chat_template_kwargs


def parse(kind: type[Parsed], raw: bytes) -> Parsed:
    try:
        given = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        is_extra = first["type"] == "extra_forbidden"
        is_tool_result = first["loc"][-1:] == ("role",) and first["input"] in ("tool", "function")
        if is_tool_result or (is_extra and _TOOLS_AND_GRAMMARS.search(str(first["loc"][-1]))):
            advice = "this server has no tools or grammars; for those, run the layer inside vLLM or SGLang"
            raise ApiError(400, f"{param} is not supported: {advice}", param, "unsupported_parameter") from None
        if is_extra:
            raise ApiError(400, f"{param} is not supported; leave it out", param, "unsupported_parameter") from None
        raise ApiError(400, f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param) from None
