"""What the server knows of single tokens."""

import re
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from rtp_llm_mori.hosts.transformers.tokenizer import reasoning_markers, special_tokens, uses_harmony
from rtp_llm_mori.serve.detokenizer import Detokenizer

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = special_tokens(tokenizer)
        self.hidden = {self.special[token] for token in self.special.keys() - reasoning_markers(tokenizer)}
        self.uses_harmony = uses_harmony(tokenizer)
        longest_first = sorted(self.special.values(), key=len, reverse=True)
        self._symbol = re.compile("|".join([*map(re.escape, longest_first), "."]), re.DOTALL)
        self.token_bytes = cache(self._token_bytes)

    def detokenizer(self, continues_text: bool) -> Detokenizer:
        return Detokenizer(self.tokenizer.backend_tokenizer, continues_text)

    def symbols(self, text: str) -> list[str]:
        """Its characters, with each special token as one."""
        return self._symbol.findall(text)

    def token_text(self, token: int) -> str:
        """A part of a character is written as OpenAI writes it, so that such tokens can be told apart."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _token_bytes(self, token: int) -> bytes:
        text = self.special.get(token) or self.detokenizer(continues_text=True).push([token], is_last=True)
        if "\N{REPLACEMENT CHARACTER}" in text:
            spelling = self.tokenizer.backend_tokenizer.id_to_token(token)
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(_BYTE_OF[letter] for letter in spelling)
        return text.encode()
