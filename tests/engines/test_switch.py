"""The variables and the commands that turn the plugin on."""

import os
import subprocess
import sys

import pytest

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.cli import engine
from rtp_llm_mori.cli.main import main
from rtp_llm_mori.hosts import sglang, vllm
from rtp_llm_mori.hosts.common.switch import options_if_asked_for


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.delenv("RTP_LLM_MORI", raising=False)


@pytest.mark.parametrize(
    ("variables", "use_mori_ep"),
    [
        ({}, None),
        ({"RTP_LLM_MORI": "", "USE_MORI_EP": "0"}, None),
        ({"RTP_LLM_MORI": "off"}, None),
        ({"RTP_LLM_MORI": "True\r"}, False),
        ({"RTP_LLM_MORI": "1", "USE_MORI_EP": "0"}, False),
        ({"USE_MORI_EP": "1"}, True),
    ],
)
def test_either_variable_asks_for_it(monkeypatch, variables, use_mori_ep):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert getattr(options_if_asked_for(), "use_mori_ep", None) is use_mori_ep


@pytest.mark.parametrize(("value", "reason"), [("maybe", "RTP_LLM_MORI is 'maybe'"), ("0", "unset one of them")])
@pytest.mark.parametrize(("host", "stops_it"), [(vllm, ValueError), (sglang, SystemExit)])
def test_an_unclear_wish_stops_the_engine(monkeypatch, value, reason, host, stops_it):
    monkeypatch.setenv("RTP_LLM_MORI", value)
    monkeypatch.setenv("USE_MORI_EP", "1")
    with pytest.raises(stops_it, match=reason):
        host.register()


def test_switched_off_it_imports_neither_torch_nor_the_extension():
    check = (
        "import sys; from rtp_llm_mori.hosts import sglang, vllm; sglang.register(); vllm.register(); "
        "sys.exit(bool({'torch', 'rtp_llm_mori._C'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.fixture
def started(monkeypatch, tmp_path):
    """Runs a command beside empty engines, and gives the server's arguments. Its variables become this process's."""
    for name in ("vllm", "sglang", "plugin-0.dist-info"):
        (tmp_path / name).mkdir()
    groups = ("vllm.general_plugins", "sglang.srt.plugins")
    (tmp_path / "plugin-0.dist-info/entry_points.txt").write_text(
        "".join(f"[{it}]\nrtp_llm_mori=a:b\n" for it in groups)
    )
    monkeypatch.syspath_prepend(tmp_path)

    def run(*words):
        given = []

        def execve(_, arguments, environment):
            given.extend(arguments[2:])
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            raise SystemExit  # as far as this program can tell

        monkeypatch.setattr(engine.os, "execve", execve)
        monkeypatch.setattr(sys, "argv", ["rtp-llm-mori", *words])
        with pytest.raises(SystemExit):
            main(words)
        return given

    return run


@pytest.mark.parametrize("switch", [["--use_mori_ep"], ["--use-mori-ep", "1"], ["--use_mori_ep=yes"]])
def test_the_command_takes_our_flags_and_passes_on_the_rest(started, monkeypatch, switch):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    arguments = started("vllm", *switch, "org/model", "-tp", "8", "--timeout_s", "5", "--enable-expert-parallel")
    assert arguments == ["vllm.entrypoints.cli.main", "serve", "org/model", "-tp", "8", "--enable-expert-parallel"]
    assert options_if_asked_for().to_dict() == MoeConfig(use_mori_ep=True, timeout_s=5).to_dict()
    assert os.environ["VLLM_PLUGINS"] == "another,rtp_llm_mori"


def test_a_flag_overrules_its_variable(started, monkeypatch):
    monkeypatch.setenv("USE_MORI_EP", "1")
    assert started("sglang", "--use_mori_ep", "0", "--model-path", "m") == ["sglang.launch_server", "--model-path", "m"]
    assert options_if_asked_for().use_mori_ep is False


def test_the_command_names_a_missing_engine(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["vllm", "org/model"]) == 1
    assert "vllm is not installed" in capsys.readouterr().err
