import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rtp_llm_mori.serve.detokenizer import Detokenizer, StopStrings
from tests.transformers_host.checkpoints import PAD, byte_tokenizer

BYTES = byte_tokenizer()
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def deltas(tokenizer, tokens, continues_text=False):
    detokenizer = Detokenizer(tokenizer.backend_tokenizer, continues_text)
    return [detokenizer.push([token], at == len(tokens)) for at, token in enumerate(tokens, 1)]


def test_characters_are_never_split():
    assert deltas(BYTES, BYTES.encode("aé語🙂")) == ["a", "", "é", "", "", "語", "", "", "", "🙂"]


@quick
@given(st.lists(st.integers(0, PAD), max_size=12))
def test_deltas_join_to_the_whole_text_even_from_broken_bytes(tokens):
    assert "".join(deltas(BYTES, tokens)) == BYTES.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(("continues_text", "expected"), [(False, ["one", " two"]), (True, [" one", " two"])])
def test_spaces_survive_a_decoder_that_drops_a_leading_one(continues_text, expected):
    words = Tokenizer(models.WordLevel({"▁a": 0, "▁one": 1, "▁two": 2}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert deltas(PreTrainedTokenizerFast(tokenizer_object=words), [1, 2], continues_text) == expected


def test_a_stray_byte_after_a_whole_character_loses_no_text():
    words = Tokenizer(models.WordLevel({"a": 0, "<0xC3>": 1, "<0xA9>": 2, "b": 3}))
    words.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(deltas(PreTrainedTokenizerFast(tokenizer_object=words), [1, 2, 2, 3, 3])) == "é\ufffdbb"


@quick
@given(st.lists(st.text("abc", max_size=3), min_size=1), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_are_found_across_deltas_and_never_shown(parts, strings):
    stops, seen, shown = StopStrings(list(map(list, strings))), "", ""
    for at, part in enumerate(parts, 1):
        seen += part
        shown += "".join(stops.push(part, at == len(parts)))
        assert stops.found == any(string in seen for string in strings)
        if stops.found:
            break
    assert shown == seen[: min((seen.index(string) for string in strings if string in seen), default=None)]


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    stops = StopStrings([list("END")])
    assert ["".join(stops.push(part, False)) for part in ("the E", "N", "OUGH")] == ["the ", "", "ENOUGH"]
