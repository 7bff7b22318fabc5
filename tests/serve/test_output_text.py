"""Where an answer ends, and what is shown of it."""

from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

from rtp_llm_mori.hosts.transformers.tokenizer import end_tokens
from rtp_llm_mori.serve.output_text import OutputText
from rtp_llm_mori.serve.vocabulary import Vocabulary
from tests.transformers_host.checkpoints import byte_tokenizer, small_config

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
TURN = "<|channel|>analysis<|message|>Hm.\n<|end|><|start|>assistant<|channel|>final<|message|>Yes.\nNo"


def tokenizer_with(*special):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def shown(said, special, stops=(), spelled=False, **options):
    """The reasoning, the answer and whether a stop string ended it."""
    tokenizer = tokenizer_with(*special)
    text, deltas = OutputText(Vocabulary(tokenizer), stops, **options), []
    tokens = (byte_tokenizer() if spelled else tokenizer).encode(said)
    for count, token in enumerate(tokens, 1):
        deltas.append(text.push(token, count == len(tokens)))
        if text.is_stopped:
            break
    return *map("".join, zip(*deltas, strict=True)), text.is_stopped


@pytest.mark.parametrize(
    ("stop", "options", "answer", "is_stopped"),
    [
        ("<|user|>", {}, "one\n", True),
        ("\n<|user|>t", {}, "one", True),
        ("<|user|>", {"spelled": True}, "one\n", True),
        ("\ntw", {}, "one", True),
        ("user", {}, "one\ntwo", False),
        ("\n<|user|>x", {}, "one\ntwo", False),
        ("user", {"skip_special_tokens": False}, "one\n<|", True),
        ("never", {"skip_special_tokens": False}, "one\n<|user|>two", False),
    ],
)
def test_stop_strings_match_special_tokens(stop, options, answer, is_stopped):
    assert shown("one\n<|user|>two", ["<|user|>"], [stop], **options) == ("", answer, is_stopped)


@pytest.mark.parametrize(
    ("said", "stops", "expected"),
    [
        (TURN, [], ("Hm.\n", "Yes.\nNo", False)),
        (TURN, ["\n", "final"], ("Hm.\n", "Yes.", True)),
        (TURN, ["<|end|>"], ("Hm.\n", "", True)),
        ("<|channel|>analysis<|message|>Cut sh", [], ("Cut sh", "", False)),
        ("<|channel|>commentary<|message|>A<|end|><|start|>assistant" + TURN, [], ("A\nHm.\n", "Yes.\nNo", False)),
        ("<|channel|>final <|constrain|>json<|message|>{}", [], ("", "{}", False)),
        ("no header", [], ("", "no header", False)),
    ],
)
def test_a_chat_parts_gpt_oss_reasoning_from_its_answer(said, stops, expected):
    assert shown(said, HARMONY, stops, splits_reasoning=True) == expected


def test_elsewhere_the_markers_of_reasoning_stay_in_the_text():
    assert shown(TURN + "<pad>", HARMONY)[1] == TURN
    assert shown(TURN, HARMONY, splits_reasoning=True, skip_special_tokens=False)[1] == TURN
    special = ["[THINK]", "[/THINK]", "<|end|>"]
    assert shown("[THINK]a[/THINK]b<|end|>", special, splits_reasoning=True)[1] == "[THINK]a[/THINK]b"


def named_ends(tokenizer, generation_ends=None, config_ends=None):
    config = small_config("mixtral", vocab_size=300, eos_token_id=config_ends)
    model = SimpleNamespace(config=config, generation_config=GenerationConfig(eos_token_id=generation_ends))
    return set(tokenizer.convert_ids_to_tokens(end_tokens(model, tokenizer)))


def test_every_file_may_name_an_end_token():
    tokenizer = tokenizer_with("<generation>", "<config>", "<template>", "<other>")
    tokenizer._set_model_specific_special_tokens({"eot_token": "<pad>"})
    tokenizer.chat_template = "{% for it in messages %}<other>{{ it.content }} <template>\n{% endfor %}"
    assert named_ends(tokenizer, [258, -1], [259, 2]) == {"<generation>", "<config>", "<template>", "<eos>", "<pad>"}


def test_the_end_of_gpt_oss_reasoning_is_not_the_end_of_its_turn():
    tokenizer = tokenizer_with(*HARMONY)
    tokenizer.chat_template = (
        "{% for it in messages %}<|start|>{{ it.role }}<|message|>{{ it.content }}<|end|>{% endfor %}"
    )
    assert named_ends(tokenizer) == {"<eos>"}


@pytest.mark.parametrize(("closing", "found"), [("<turn>\n", {"<turn>"}), ("<turn><eos>", set())])
def test_a_token_not_marked_special_ends_a_turn_only_as_the_templates_last_word(closing, found):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "{% for it in messages %}{{ it.content }}" + closing + "{% endfor %}"
    assert named_ends(tokenizer) == {"<eos>", *found}
