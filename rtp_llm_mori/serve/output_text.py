"""From generated tokens to what a client reads: stop strings, special tokens and reasoning."""

from collections.abc import Sequence

from rtp_llm_mori.hosts.transformers.tokenizer import HARMONY_MARKER
from rtp_llm_mori.serve.detokenizer import StopStrings
from rtp_llm_mori.serve.vocabulary import Vocabulary


class OutputText:
    """A stop string is looked for in the answer as it is shown. One that holds a special token also matches where
    that token is hidden; were all to, "end" would stop at an <|end|> that nobody sees.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        continues_text: bool = False,
        splits_reasoning: bool = False,
    ) -> None:
        self.length = 0  # of the text so far, with what is held back
        self._special = vocabulary.special
        self._hidden = vocabulary.hidden if skip_special_tokens else set()
        self._detokenizer = vocabulary.detokenizer(continues_text)
        self._special_stops = StopStrings([it for stop in stops if len(it := vocabulary.symbols(stop)) < len(stop)])
        self._stops = StopStrings([list(stop) for stop in stops])
        self._channels = (
            _HarmonyChannels() if splits_reasoning and skip_special_tokens and vocabulary.uses_harmony else None
        )

    @property
    def is_stopped(self) -> bool:
        return self._special_stops.found or self._stops.found

    def push(self, token: int | None, is_last: bool, may_stop: bool = True) -> tuple[str, str]:
        """The reasoning and the answer that can now be shown."""
        symbols = list(self._detokenizer.push([] if token is None or token in self._special else [token], is_last))
        if token in self._special:
            symbols.append(self._special[token])
        self.length += sum(len(symbol) for symbol in symbols if symbol not in self._hidden)
        symbols = [it for it in self._special_stops.push(symbols, is_last, may_stop) if it not in self._hidden]
        reasoning, answer = self._channels.push(symbols) if self._channels else ("", "".join(symbols))
        return reasoning, "".join(self._stops.push(answer, is_last or self._special_stops.found, may_stop))


class _HarmonyChannels:
    """Takes gpt-oss's headers out. What is said on any channel but "final" is reasoning."""

    def __init__(self) -> None:
        self._header: str | None = None  # while one is being read
        self._is_answer = True
        self._has_spoken = {True: False, False: False}

    def push(self, symbols: Sequence[str]) -> tuple[str, str]:
        said = {True: "", False: ""}
        for part in (part for symbol in symbols for part in HARMONY_MARKER.split(symbol) if part):
            if part == "<|message|>":
                _, has_channel, channel = (self._header or "").rpartition("<|channel|>")
                self._header, self._is_answer = None, not has_channel or channel.strip().startswith("final")
                if self._has_spoken[self._is_answer]:
                    said[self._is_answer] += "\n"
            elif self._header is not None or HARMONY_MARKER.match(part):
                self._header = (self._header or "") + part
            else:
                said[self._is_answer] += part
                self._has_spoken[self._is_answer] = True
        return said[False], said[True]
