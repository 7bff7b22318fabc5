"""Turning a stream of tokens into a stream of text."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Holds tokens back until they end on a whole character."""

    def __init__(self, tokenizer: Any, continues_text: bool) -> None:
        self._backend = tokenizer.backend_tokenizer
        # Some decoders drop a text's leading space, so a continuation is decoded behind a letter.
        self._letter: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._stream = DecodeStream(self._letter if continues_text else [], skip_special_tokens=True)
        self._held: list[int] = []

    def push(self, tokens: Sequence[int], is_last: bool) -> str:
        self._held += tokens
        try:
            text = self._stream.step(self._backend, list(tokens))
        except Exception:  # a stray byte, with which byte fallback would garble characters that are already sent
            self._stream = DecodeStream(self._letter, skip_special_tokens=True)
            text = self._stream.step(self._backend, self._held)
        if text is None:
            return self._backend.decode(self._held, skip_special_tokens=True) if is_last else ""
        self._held = []
        return text


class StopStrings:
    """Ends the text before the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""

    def push(self, delta: str, is_last: bool) -> str:
        text = self._held + delta
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if is_last else next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]
