import ast
import pickle
from argparse import ArgumentParser
from pathlib import Path

import pytest

from rtp_llm_mori import MoeConfig, config
from rtp_llm_mori.cli.flags import add_flags, given_fields

ROOT = Path(__file__).parent.parent


def from_command_line(*argv):
    parser = ArgumentParser()
    add_flags(parser)
    return MoeConfig.from_env(**given_fields(parser.parse_args(argv)))


@pytest.mark.parametrize(
    ("text", "value"),
    [(text, True) for text in ("yes", "TRUE", "t", "1", "On", "true\r")]
    + [(text, False) for text in ("no", "False", "F", "0", "off", " 0 ")],
)
def test_booleans_take_rtp_llms_spellings(monkeypatch, text, value):
    assert from_command_line("--use_mori_ep", text).use_mori_ep is value
    monkeypatch.setenv("USE_MORI_EP", text)
    assert MoeConfig.from_env().use_mori_ep is value


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("USE_MORI_EP", "ture"),
        ("USE_MORI_EP", "y"),
        ("FAKE_BALANCE_EXPERT", ""),
        ("RTP_LLM_MORI_MAX_TOKENS_PER_RANK", "4k"),
        ("RTP_LLM_MORI_MAX_TOKENS_PER_RANK", "1.5"),
        ("RTP_LLM_MORI_MAX_TOKENS_PER_RANK", "0"),
        ("RTP_LLM_MORI_MAX_TOKENS_PER_RANK", "9" * 30),
        ("RTP_LLM_MORI_TIMEOUT_S", "nan"),
        ("RTP_LLM_MORI_WIRE_FORMAT", "int4"),
    ],
)
def test_a_bad_variable_is_named_with_its_value(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable} is '?{text}"):
        MoeConfig.from_env()


def test_a_misspelt_flag_value_is_named(capsys):
    with pytest.raises(SystemExit):
        from_command_line("--use_mori_ep", "ture")
    assert "'ture', which is not a boolean" in capsys.readouterr().err


def test_flag_beats_environment_beats_default(monkeypatch):
    assert not from_command_line().use_mori_ep
    assert from_command_line("--use-mori-ep").use_mori_ep
    monkeypatch.setenv("USE_MORI_EP", "1")
    assert from_command_line().use_mori_ep
    assert not from_command_line("--use_mori_ep=0").use_mori_ep


def test_only_from_env_reads_the_environment_and_never_for_the_models_shape(monkeypatch):
    monkeypatch.setenv("USE_MORI_EP", "1")
    monkeypatch.setenv("HIDDEN_SIZE", "7")
    assert not MoeConfig().use_mori_ep
    assert MoeConfig.from_env() == MoeConfig(use_mori_ep=True)


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size is 0"),
        ({"expert_num": 4, "moe_k": 5}, ValueError, "moe_k is 5"),
        ({"timeout_s": float("nan")}, ValueError, "timeout_s is nan"),
        ({"activation": "swish"}, ValueError, "choose one of silu"),
        ({"use_mori_ep": "false"}, TypeError, "use_mori_ep is 'false'"),
        ({"moe_k": True}, TypeError, "moe_k is True"),
        ({"moe_k": 1.5}, TypeError, "moe_k is 1.5"),
        ({"use_mori": True}, TypeError, "no field 'use_mori'"),
    ],
)
def test_bad_fields_are_refused(fields, error, words):
    with pytest.raises(error, match=words):
        MoeConfig(**fields)


def test_a_refused_assignment_changes_nothing():
    edited = MoeConfig(expert_num=4, moe_k=2)
    with pytest.raises(ValueError, match="moe_k is 5"):
        edited.moe_k = 5
    edited.wire_format = "FP8"
    assert edited == MoeConfig(expert_num=4, moe_k=2, wire_format="fp8")


def test_every_field_survives_pickling_and_printing():
    def another(option):
        if isinstance(option.default, bool):
            return True
        return option.choices[-1] if option.choices else option.default + type(option.default)(3)

    fields = {option.name: another(option) for option in MoeConfig.options()} | {"expert_num": 8}
    for original in (MoeConfig(), MoeConfig(**fields)):
        assert pickle.loads(pickle.dumps(original)) == original == eval(repr(original))
    assert original.to_dict() == fields


def test_the_stub_and_the_manual_list_every_field():
    stub = ast.parse(Path(config.__file__).with_name("_C.pyi").read_text())
    declared = {n.target.id: n.annotation.id for n in ast.walk(stub) if isinstance(n, ast.AnnAssign)}
    assert declared == {option.name: type(option.default).__name__ for option in MoeConfig.options()}
    manual = (ROOT / "docs/options.md").read_text()
    assert [name for name in declared if f"| `{name}` |" not in manual] == []


def test_another_programs_variables_are_not_read(monkeypatch):
    monkeypatch.setenv("EXECUTOR", "kubernetes")
    monkeypatch.setenv("WIRE_FORMAT", "fp8")
    assert MoeConfig.from_env() == MoeConfig()
    assert {option.env for option in MoeConfig.options() if not option.env.startswith("RTP_LLM_MORI_")} == {
        "",
        "USE_MORI_EP",
        "FAKE_BALANCE_EXPERT",
    }
