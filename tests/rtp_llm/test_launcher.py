"""The command, down through two levels of spawned processes."""

import json
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest

from rtp_llm_mori.cli import rtp_llm
from rtp_llm_mori.cli.main import main
from rtp_llm_mori.hosts.rtp_llm.options import inherited_options
from tests.mori.double import needs_wheel
from tests.reference import tolerance


def launch(folder, *flags):
    command = [sys.executable, "-m", "rtp_llm_mori", "rtp-llm", "--checkpoint_path", folder, *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


@needs_wheel
@pytest.mark.usefixtures("host")
def test_every_spawned_rank_runs_the_plugin_with_the_launchers_options(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_MORI_EP", "1")
    monkeypatch.setenv("RTP_LLM_MORI_MAX_TOKENS_PER_RANK", "77")
    ours = ["--max-tokens-per-rank=5", "--executor", "torch"]
    server = launch(tmp_path, "--dp_size", "2", *ours, "--specify_gpu_arch", "950")
    assert server.returncode == 0, server.stderr
    for rank in (0, 1):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["error"] < tolerance("bf16")
        assert (report["router_class"], report["max_tokens_per_rank"]) == ("MoriEpIntranodeRouter", 5)


@pytest.mark.parametrize(
    ("flags", "variable", "wanted"),
    [
        ([], None, False),
        (["--use_mori_ep", "1"], None, True),
        (["--use_mori_ep"], "off", True),
        ([], "TRUE", True),
        (["--use_mori_ep", "0"], "1", False),
    ],
)
def test_use_mori_ep_reaches_the_plugin_and_never_the_host(flags, variable, wanted, monkeypatch):
    if variable:
        monkeypatch.setenv("USE_MORI_EP", variable)
    monkeypatch.setattr(rtp_llm, "find_spec", lambda name: True)
    with mock.patch("os.execve", side_effect=SystemExit) as execve, pytest.raises(SystemExit):
        main(["rtp-llm", "--tp_size", "8", *flags, "--timeout_keep_alive=9"])
    _, command, environment = execve.call_args.args
    assert command[3:] == ["--tp_size", "8", "--timeout_keep_alive=9"]
    assert environment["USE_MORI_EP"] == "0"
    with mock.patch.dict("os.environ", environment):
        assert inherited_options().use_mori_ep is wanted


@pytest.mark.usefixtures("host")
def test_a_refusal_in_a_rank_ends_the_command(tmp_path):
    server = launch(tmp_path, "--dp_size", "1", "--phy2log_path", "map.json")
    assert server.returncode == 1
    assert "phy2log_path is map.json" in server.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--use_mori", "1"], "write --use_mori_ep"),
        (["--fake_balance=1"], "write --fake_balance_expert"),
        pytest.param(
            [], "RTP-LLM is not installed", marks=pytest.mark.skipif(bool(find_spec("rtp_llm")), reason="it is")
        ),
    ],
)
def test_the_launcher_explains_why_it_cannot_start(flags, message, capsys):
    assert main(["rtp-llm", *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_launcher_needs_none_of_the_libraries_that_no_deps_leaves_out():
    absent = ["transformers", "safetensors", "fastapi", "pydantic", "ijson", "matplotlib", "tabulate", "tqdm"]
    imports = "import rtp_llm_mori.cli.main, rtp_llm_mori.hosts.rtp_llm.server"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); {imports}"
    assert subprocess.run([sys.executable, "-c", script], timeout=200).returncode == 0


def test_the_server_module_needs_the_launcher():
    with pytest.raises(ValueError, match="start the server with `rtp-llm-mori rtp-llm`"):
        inherited_options()
