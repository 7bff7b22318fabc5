"""Turning a stream of tokens into a stream of text."""

from collections.abc import Sequence
from typing import Any

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Holds tokens back until they end on a whole character."""

    def __init__(self, tokenizer: Any, continues_text: bool) -> None:
        self._tokenizer = tokenizer
        # Some decoders drop a text's leading space, so later pieces are decoded behind a letter.
        self._letter: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._letter_length = len(self._decode(self._letter))
        self._continues_text = continues_text
        self._held: list[int] = []

    def push(self, tokens: Sequence[int], is_last: bool) -> str:
        self._held += tokens
        if self._continues_text:
            text = self._decode(self._letter + self._held)[self._letter_length :]
        else:
            text = self._decode(self._held)
        if not is_last and (not text or text.endswith(_UNFINISHED)):
            return ""
        self._held, self._continues_text = [], True
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class StopStrings:
    """Ends the text before the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""

    def push(self, piece: str, is_last: bool) -> str:
        text = self._held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if is_last else next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]
