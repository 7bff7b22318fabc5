import subprocess
import sys
from importlib.metadata import version

import pytest

from rtp_llm_mori.cli.main import main
from rtp_llm_mori.config import EXECUTOR_NAMES, FORMAT_NAMES, ROUTER_NAMES
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.strategy import select

EVERY_HELP = """
import contextlib, sys
from rtp_llm_mori.cli.main import COMMANDS, main

for words in [[], *([module.__name__.rpartition(".")[2].replace("_", "-")] for module in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
sys.exit("torch" in sys.modules)
"""


def printed(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


def test_no_help_imports_torch():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "usage: rtp-llm-mori rtp-llm" in done.stdout


def test_the_version_is_the_installed_one(capsys):
    assert printed(capsys, "--version") == f"rtp-llm-mori {version('rtp-llm-mori')}\n"


def test_help_lists_every_format_router_and_executor(capsys):
    assert set(FORMAT_NAMES) == set(FORMATS_BY_NAME)
    assert set(ROUTER_NAMES) == {router.name for router in select.ROUTERS}
    assert set(EXECUTOR_NAMES) == {executor.name for executor in select.EXECUTORS}
    text = printed(capsys, "check", "--help")
    assert all(name in text for name in (*FORMAT_NAMES, *ROUTER_NAMES, *EXECUTOR_NAMES))
