"""What commands need around a model: its tokenizer, and libraries that keep quiet."""

import threading
import warnings
from typing import Any

import huggingface_hub
import transformers
from jinja2 import TemplateError
from tqdm import tqdm

from rtp_llm_mori import with_heartbeat
from rtp_llm_mori.utils.errors import describe


def quiet_libraries(show_progress: bool) -> None:
    """For a process that a command owns. Every rank would otherwise repeat each notice and bar."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leave behind
    if not show_progress:
        transformers.logging.disable_progress_bar()


def load_tokenizer(model: Any) -> Any:
    """The tokenizer of a model from `from_pretrained`. Every rank calls this."""
    name = model.name_or_path
    with with_heartbeat(model.moe_factory.coordinator, "loading the tokenizer"):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=model.config, trust_remote_code=False)
        except Exception as error:
            raise ValueError(f"cannot load the tokenizer of {name}: {' '.join(describe(error).split())}") from error
        # Without its files, a tokenizer loads with nothing but special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise FileNotFoundError(f"{name} has no tokenizer; put its tokenizer.json beside the weights")
    if isinstance(tokenizer.chat_template, str):  # an editor's byte-order mark would begin every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\N{BYTE ORDER MARK}")
    return tokenizer


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """The tokens that ask for the assistant's next turn."""
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except TemplateError as error:
        raise ValueError(f"the model's chat template refused the messages: {error}") from None
