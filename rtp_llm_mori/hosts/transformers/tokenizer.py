"""What commands need around a model: its tokenizer, and libraries that keep quiet."""

import inspect
import re
import sys
import threading
import warnings
from typing import Any

import huggingface_hub
import transformers
from jinja2 import TemplateSyntaxError
from tqdm import tqdm

from rtp_llm_mori.utils.errors import describe

# gpt-oss's format, harmony, wraps each message of a turn: <|start|>role<|channel|>name<|message|>text<|end|>
HARMONY_MARKER = re.compile(r"(<\|(?:start|channel|constrain|message|end)\|>)")
_REASONING_MARKER = re.compile("think|thought|reasoning|channel", re.IGNORECASE)
_PART_CHARACTERS = 8192
_TOKENS_PER_CUT = 64  # more than cutting a word or a special token in two can add


class PromptTooLong(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"it has more tokens than the context of {limit} holds; shorten it")


def quiet_libraries(show_progress: bool) -> None:
    """For a process that a command owns. Every rank would otherwise repeat each notice, and bars garble a log file."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leave behind
    if not (show_progress and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()


def load_tokenizer(model: Any) -> Any:
    """The model may be on the meta device."""
    name = model.name_or_path
    try:
        # Mistral's own format has neither a template nor a decoder that streams.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, config=model.config, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:
        raise ValueError(f"cannot load the tokenizer of {name}: {' '.join(describe(error).split())}") from error
    # Without its files, a tokenizer loads with nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise FileNotFoundError(f"{name} has no tokenizer; put its tokenizer.json beside the weights")
    if isinstance(tokenizer.chat_template, str):  # an editor's byte-order mark would begin every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\N{BYTE ORDER MARK}")
    return tokenizer


def encode_text(tokenizer: Any, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
    _refuse_if_far_too_long(tokenizer, text, limit)
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def encode_chat(
    tokenizer: Any,
    messages: list[dict[str, str]],
    limit: int,
    variables: dict[str, Any] | None = None,
    *,
    add_special_tokens: bool = False,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> list[int]:
    """By default, the tokens that ask for the assistant's next turn. `variables` are the template's."""
    if len(messages) > limit:
        raise PromptTooLong(limit)
    options = dict(variables or {})
    reserved = {"self", "messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
    if taken := sorted(options.keys() & reserved):
        raise ValueError(f"{taken[0]} is not a variable of the chat template; leave it out")
    options |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the model's chat template refused the messages: {error}") from None
    if add_special_tokens:
        return encode_text(tokenizer, text, limit)
    _refuse_if_far_too_long(tokenizer, text, limit)
    # Not from `text`: a tokenizer may be set to keep special tokens in messages apart from the template's.
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def _refuse_if_far_too_long(tokenizer: Any, text: str, limit: int) -> None:
    """Counts in parts, so that the time and memory spent follow the limit and not the text."""
    at_least = 0
    for end in range(_PART_CHARACTERS, len(text), _PART_CHARACTERS):
        part = tokenizer.encode(text[end - _PART_CHARACTERS : end], add_special_tokens=False)
        if (at_least := at_least + max(len(part) - _TOKENS_PER_CUT, 0)) > limit:
            raise PromptTooLong(limit)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def reasoning_markers(tokenizer: Any) -> set[int]:
    """The special tokens that part reasoning from the answer. Text without them would run the two together."""
    special = special_tokens(tokenizer)
    markers = {token for token, text in special.items() if _REASONING_MARKER.search(text)}
    if uses_harmony(tokenizer):
        markers |= {token for token, text in special.items() if HARMONY_MARKER.match(text)}
    return markers


def uses_harmony(tokenizer: Any) -> bool:
    return {"<|channel|>", "<|message|>"} <= set(special_tokens(tokenizer).values())


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Every token that the model's files say ends a turn. Each file often names only some."""
    added, text_config = tokenizer.added_tokens_decoder, model.config.get_text_config()
    # Where config.json names none, its class supplies an id that may be an ordinary token's.
    configured = [end for it in (model.config, text_config) for end in _ids(getattr(it, "eos_token_id", None))]
    named = [getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "eot", "eom")]
    ends = [*_ids(model.generation_config.eos_token_id), *filter(added.__contains__, configured), *named]
    ends.append(_template_end(tokenizer))
    return [end for end in dict.fromkeys(ends) if end is not None and 0 <= end < text_config.vocab_size]


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else list(value or ())


def _template_end(tokenizer: Any) -> int | None:
    """The token with which the chat template closes the assistant's turn."""
    answer = "\N{SNOWMAN}"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": answer}]
    try:
        rest = tokenizer.apply_chat_template(chat, tokenize=False).partition(answer)[2].lstrip()
    except TemplateSyntaxError as error:
        raise ValueError(f"the model's chat template is broken on line {error.lineno}: {error.message}") from None
    except Exception:  # there is no template, or it wants other messages
        return None
    markers, added = reasoning_markers(tokenizer), tokenizer.added_tokens_decoder.items()
    # One that is not marked special must be the last word: </answer> may be followed by the real end.
    closing = (
        token for token, it in added if it.content == rest.rstrip() or (it.special and rest.startswith(it.content))
    )
    return next((token for token in closing if token not in markers), None)
