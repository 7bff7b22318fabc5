"""Turning a stream of tokens into a stream of text."""

from collections.abc import Sequence
from itertools import product

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Holds tokens back until they end on a whole character."""

    def __init__(self, tokenizer: Tokenizer, continues_text: bool) -> None:
        self._tokenizer = tokenizer
        # Some decoders drop a text's leading space, so a continuation is decoded behind a letter.
        self._letter: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._stream = DecodeStream(self._letter if continues_text else [], skip_special_tokens=True)
        self._held: list[int] = []

    def push(self, tokens: Sequence[int], is_last: bool) -> str:
        self._held += tokens
        try:
            text = self._stream.step(self._tokenizer, list(tokens)) if tokens else None
        except Exception:  # a stray byte, with which byte fallback would garble characters that are already sent
            self._stream = DecodeStream(self._letter, skip_special_tokens=True)
            text = self._stream.step(self._tokenizer, self._held)
        if text is None:
            return self._tokenizer.decode(self._held, skip_special_tokens=True) if is_last else ""
        self._held = []
        return text


class StopStrings:
    """Ends the text before the first stop string, and holds back what may yet become one.

    Texts and stop strings are lists of symbols, each a character or a whole special token.
    """

    def __init__(self, stops: Sequence[list[str]]) -> None:
        self.found = False
        self._stops = stops
        self._held: list[str] = []

    def push(self, delta: Sequence[str], is_last: bool, may_stop: bool = True) -> list[str]:
        """Without `may_stop`, a stop string that ends in this delta is passed over."""
        text, old = [*self._held, *delta], len(self._held)
        safe = len(text)
        for at, stop in product(range(len(text)), self._stops):
            if text[at] != stop[0] or at + len(stop) <= old:
                continue
            part = text[at : at + len(stop)]
            if may_stop and part == stop:
                self.found = True
                return text[:at]
            if not is_last and len(part) < len(stop) and part == stop[: len(part)]:
                safe = min(safe, at)
        self._held = text[safe:]
        return text[:safe]
