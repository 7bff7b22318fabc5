import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from rtp_llm_mori.cli.launch import on_ranks


def start(folder, scenario, *flags, launcher=()):
    (folder / "tmp").mkdir()
    command = [sys.executable, *launcher, "-m", "tests.launched", "launched", scenario, folder, "--device=cpu", *flags]
    environment = os.environ | {"TMPDIR": str(folder / "tmp")}
    root = Path(__file__).parent.parent
    return subprocess.Popen(
        command, cwd=root, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def left_behind(folder):
    processes = [file.stem for file in folder.glob("*.pid") if Path("/proc", file.stem).exists()]
    return processes + list(folder.glob("tmp/rtp-llm-mori*"))


def test_it_joins_the_job_that_torchrun_started(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = start(tmp_path, "works", launcher=torchrun)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert sorted(file.read_text() for file in tmp_path.glob("*.pid")) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize(
    ("scenario", "words"), [("refuses", "given nonsense"), ("crashes", "rank 1 was ended by SIGKILL")]
)
def test_one_ranks_failure_ends_all_and_is_said_once(tmp_path, scenario, words):
    process = start(tmp_path, scenario, "--ep-size", "2")
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert errors.count(words) == 1 and "Traceback" not in errors
    assert left_behind(tmp_path) == []


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    process = start(tmp_path, "waits", "--ep_size", "2")
    while len(list(tmp_path.glob("*.pid"))) < 2 and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 130)
    assert left_behind(tmp_path) == []


@pytest.mark.parametrize(
    ("ep_size", "words"), [(4, "4 ranks need a GPU each, and this machine shows 2"), (0, "--ep_size is 0")]
)
def test_impossible_worlds_are_refused_before_anything_starts(monkeypatch, ep_size, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match=words):
        on_ranks(pytest.fail, Namespace(ep_size=ep_size, device="auto"))
