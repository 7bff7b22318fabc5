"""The tune command, on a package whose timings are known, and on the MoRI double."""

import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from rtp_llm_mori import FusedMoeFactory, MoeConfig
from rtp_llm_mori.measure import gpu_busy
from rtp_llm_mori.measure.reference import RandomLayer, row_errors
from rtp_llm_mori.routers.mori import launch_config
from rtp_llm_mori.strategy.tuning_file import TUNING_FILE
from tests.commands import all_end
from tests.mori import double
from tests.ranks import run_ranks
from tests.tuning.commands import FLAGS, Command, on_a_full_disk, run, small_config, with_plugin


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "tuning.json"
    result = run("tune", *FLAGS, "--ep_size", 2, "--tokens", 1, 8, "--out", path)
    assert result.status == 0, result.err
    entries = {(entry.router, entry.executor, entry.tokens): entry for entry in TUNING_FILE.read(path)}
    return SimpleNamespace(path=path, entries=entries, result=result)


def serve(prepare, options, tokens):
    """What a layer is built from, and the settings that it has for this many tokens a rank."""
    prepare()
    layer = RandomLayer(small_config(**options))
    with FusedMoeFactory(layer.config) as factory:
        moe, batch = factory.create(layer.weights(factory.local_experts)), layer.batch(tokens, factory.coordinator.rank)
        factory.warmup()
        assert row_errors(moe(*batch), layer.output(*batch)).max() < 0.03
        settings = {**moe.router.settings(tokens), **moe.executor.settings(tokens * layer.config.moe_k)}
        return moe.strategy.pair, {knob: tuple(vars(setting).values()) for knob, setting in settings.items()}


def test_every_pair_is_measured_at_every_bucket(tuned):
    routers, executors = ("laned", "torch_distributed"), ("geared", "hasty", "torch")
    assert set(tuned.entries) == {(a, b, tokens) for a in routers for b in executors for tokens in (1, 8)}
    assert {entry.versions["example-moe"] for entry in tuned.entries.values()} == {"1.0"}
    assert "Fastest: laned + geared" in tuned.result.out


def test_the_slowest_rank_counts_and_fast_wrong_settings_lose(tuned):
    entry = tuned.entries["laned", "geared", 8]
    assert entry.executor_settings == {"gear": {"name": "better"}}
    assert (entry.default_us, entry.us) == (13000, 9000)
    assert re.search("'wrong_on_the_last_rank'}}: on rank 1, .* is off by", tuned.result.err)
    assert re.search("'writes_nothing'}}: on rank 0, .* holds NaN", tuned.result.err)
    assert "'raises'}}: on rank 1, RuntimeError: out of resources" in tuned.result.err


def test_a_fast_wrong_executor_gets_no_time(tuned):
    assert all(entry.wrong and not entry.us for entry in tuned.entries.values() if entry.executor == "hasty")


def test_dispatch_and_combine_are_timed_as_a_pair(tuned):
    assert tuned.entries["laned", "torch", 8].router_settings == {"lanes": {"count": 2}}


def test_a_gain_within_the_noise_keeps_the_default(tuned):
    assert tuned.entries["laned", "geared", 1].executor_settings == {}


def test_the_results_reach_every_rank_of_a_layer(tuned):
    served = run_ranks(2, serve, with_plugin, {"tuning_file": str(tuned.path)}, 7)
    assert served == 2 * [(("laned", "geared"), {"lanes": (2,), "gear": ("better",)})]


def test_a_plugin_takes_part_in_selection_without_a_file():
    assert run_ranks(2, serve, with_plugin, {}, 7)[0] == (("laned", "geared"), {"lanes": (1,), "gear": ("usual",)})


def test_a_pinned_executor_narrows_the_search_and_a_second_run_adds_only_what_is_new(tmp_path):
    tune = partial(run, "tune", *FLAGS, "--executor", "GEARED", "--out", tmp_path / "tuning.json")
    assert tune("--tokens", 9).status == 0
    second = tune("--tokens", 10, 99, "--max_tokens_per_rank", 16)
    assert "  10 tokens" not in second.err and "  16 tokens" in second.err
    assert "  10 tokens" in tune("--tokens", 10, "--again").err
    entries = TUNING_FILE.read(tmp_path / "tuning.json")
    assert [(entry.pair, entry.tokens) for entry in entries] == [(("local", "geared"), 10), (("local", "geared"), 16)]


def test_a_run_in_which_nothing_is_right_fails(tmp_path):
    result = run("tune", *FLAGS, "--executor", "hasty", "--tokens", 4, "--out", tmp_path / "tuning.json")
    assert result.status == 1 and "no router and executor got through" in result.err


def test_a_candidate_that_crashes_takes_only_a_compiling_worker(tmp_path):
    flags = ("--executor", "geared", "--tokens", 4, "--workers", 2, "--out", tmp_path / "tuning.json")
    result = run("tune", *FLAGS, *flags, EXAMPLE_GEARS="crash")
    assert result.status == 0 and "1 crashed" in result.err
    assert TUNING_FILE.read(tmp_path / "tuning.json")[0].executor_settings == {"gear": {"name": "lopsided"}}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_second_tuner_waits_and_then_finishes_a_stopped_ones_work(tmp_path, stop):
    path = tmp_path / "tuning.json"
    words = ("tune", *FLAGS, "--ep_size", 2, "--executor", "geared", "--router", "laned", "--tokens", 1, 4)
    first = Command(*words, "--out", path, EXAMPLE_MISHAPS="4:stall")
    ranks = first.until(lambda _: path.exists())
    second = Command(*words, "--out", path)
    second.until(lambda err: "waiting for the other process" in err)
    psutil.Process(first.process.pid).send_signal(stop)
    first.finish()
    result = second.finish()
    assert result.status == 0 and "  1 tokens" not in result.err and all_end(ranks)
    assert [entry.tokens for entry in TUNING_FILE.read(path)] == [1, 4]


def test_a_damaged_file_is_left_alone(tmp_path):
    (path := tmp_path / "tuning.json").write_text('{"kind": "tuning f')
    result = run("tune", *FLAGS, "--out", path)
    assert result.status == 1 and "is not a usable tuning file" in result.err and "Traceback" not in result.err
    assert path.read_text() == '{"kind": "tuning f'


def test_the_file_keeps_its_permissions_and_a_read_only_one_is_refused(tmp_path, tuned):
    path = shutil.copy(tuned.path, tmp_path / "tuning.json")
    tune = partial(run, "tune", *FLAGS, "--executor", "torch", "--tokens", 1, "--again", "--out", path)
    path.chmod(0o400)
    assert "is read-only" in tune().err and path.read_bytes() == tuned.path.read_bytes()
    path.chmod(0o600)
    assert tune().status == 0 and path.stat().st_mode & 0o777 == 0o600
    assert len(TUNING_FILE.read(path)) == len(tuned.entries) + 1


def test_what_is_not_a_plain_file_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    assert "is not a plain file" in run("tune", *FLAGS, "--out", path).err and path.is_fifo()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [({"prepare": on_a_full_disk}, "could not save"), ({"EXAMPLE_MISHAPS": "1:raise"}, "no router and executor got")],
)
def test_old_entries_do_not_pass_for_those_of_a_run_that_failed(tmp_path, tuned, trouble, message):
    path = shutil.copy(tuned.path, tmp_path / "tuning.json")
    tune = partial(run, "tune", *FLAGS, "--executor", "geared", "--tokens", 1, "--again", "--out", path)
    assert tune().status == 0
    before, result = path.read_bytes(), tune(**trouble)
    assert result.status == 1 and message in result.err and "Fastest" not in result.out
    assert path.read_bytes() == before and not list(tmp_path.glob(".*draft*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden_size 32", "add --intermediate_size, --expert_num, --moe_k"),
        ("--shape 32,32,4", "is not hidden_size,intermediate_size"),
        ("--shape 1048576,1048576,8,2", "use a smaller shape"),
        ("--shape 32,32,4,2 --workers 99999", "from 1 to 256"),
        ("--shape 32,32,4,5", "moe_k is 5"),
        ("--shape 32,32,4,2 --tokens 0", "not a whole number from 1"),
        ("--shape 32,32,4,2 --executor fastest", "executor is 'fastest'"),
        ("--model some/model --moe_k 2", "drop --moe_k"),
    ],
)
def test_bad_flags_get_one_message(tmp_path, flags, message):
    result = run("tune", *flags.split(), "--device", "cpu", "--out", tmp_path / "tuning.json")
    assert result.status and message in result.err and "Traceback" not in result.err


def on_a_double_where_copying_is_faster():
    """Two candidates a phase stand for the many; the second has more blocks than the card can hold."""
    with_plugin()
    double.install()
    from example_moe import Clock

    from rtp_llm_mori.routers.mori.router import MoriRouter

    def dispatch(self, tokens, size, out, real=MoriRouter.dispatch):
        Clock.spend(1 + 2 * self.settings(size)["combine"].zero_copy + (self.name != "mori_intranode"))
        return real(self, tokens, size, out)

    MoriRouter.dispatch = dispatch
    launch_config.candidates = lambda *_: [launch_config.LaunchConfig(32, 4), launch_config.LaunchConfig(9999, 4)]


@double.needs_wheel
def test_moris_kernel_types_launch_configs_and_zero_copy_are_searched(tmp_path):
    path, prepare = tmp_path / "tuning.json", on_a_double_where_copying_is_faster
    flags = ("--ep_size", 2, "--executor", "torch", "--tokens", 4, "--max_tokens_per_rank", 4, "--out", path)
    result = run("tune", *FLAGS, *flags, prepare=prepare)
    assert f"Fastest: mori_intranode + torch. Run with --tuning_file {path} --use_mori_ep" in result.out, result.err
    assert "blocks must be from 1 to 304" in result.err
    assert {"mori_low_latency", "torch_distributed"} < {entry.router for entry in TUNING_FILE.read(path)}

    options = {"tuning_file": str(path), "max_tokens_per_rank": 4}
    pair, settings = run_ranks(2, serve, prepare, options | {"use_mori_ep": True}, 4)[0]
    assert pair == ("mori_intranode", "torch") and settings["combine"] == (32, 4, 0, False)
    assert run_ranks(2, serve, prepare, options, 4)[0][0] == ("laned", "torch")


def test_a_models_config_gives_a_file_that_its_host_applies(tmp_path):
    from rtp_llm_mori import from_pretrained
    from tests.transformers_host.checkpoints import small_checkpoint

    small_checkpoint(tmp_path / "model", "gpt_oss")
    flags = ["--model", tmp_path / "model", "--device", "cpu", "--tokens", "2", "--out", tmp_path / "tuning.json"]
    assert run("tune", *flags, prepare=None).status == 0
    model = from_pretrained(tmp_path / "model", device="cpu", tuning_file=str(tmp_path / "tuning.json"))
    with model.moe_factory as factory:
        assert all(list(layer.router.pins) == [2] for layer in factory.layers)


@pytest.mark.parametrize(
    ("taken_gib", "percents", "message"),
    [(0.6, [0], None), (0.6, [90, 40, 0], None), (30, [0], "30.0 GiB of its memory"), (1, [80] * 12, "80% busy")],
)
def test_a_gpu_that_another_job_uses_is_refused(monkeypatch, taken_gib, percents, message):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((80 - taken_gib) * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "utilization", lambda _: percents.pop(0))
    monkeypatch.setattr(gpu_busy, "_PAUSE_S", 0)
    if message:
        with pytest.raises(ValueError, match=f"{message}.*--allow_busy"):
            gpu_busy.require_idle(torch.device("cuda", 0))
    else:
        gpu_busy.require_idle(torch.device("cuda", 0))
        assert not percents


@pytest.mark.gpu
def test_tuned_tiles_are_right_on_a_gpu(tmp_path):
    shape, path = {"hidden_size": 512, "intermediate_size": 256, "expert_num": 8, "moe_k": 2}, tmp_path / "tuning.json"
    flags = f"--shape 512,256,8,2 --executor triton --tokens 16 --budget_s 40 --allow_busy --out {path}".split()
    subprocess.run([sys.executable, "-m", "rtp_llm_mori", "tune", *flags], check=True, timeout=280)
    assert [entry.timing for entry in TUNING_FILE.read(path)] == ["graph"]
    layer = RandomLayer(MoeConfig(**shape, tuning_file=str(path)), device=torch.device("cuda", 0))
    with FusedMoeFactory(layer.config) as factory:
        moe, batch = factory.create(layer.weights(factory.local_experts)), layer.batch(13)
        assert list(moe.executor.pins) == [32] and row_errors(moe(*batch), layer.output(*batch)).max() < 0.03
