"""The bench command, on a package whose timings and failures are known."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from rtp_llm_mori.formats import MXFP4
from rtp_llm_mori.measure import gpu_busy
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.measure.roofline import Roofline, least_work
from rtp_llm_mori.measure.routing import RankLoad
from rtp_llm_mori.spec.layer_spec import LayerSpec, probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.tuning_file import TUNING_FILE
from rtp_llm_mori.tools import store
from rtp_llm_mori.tools.bench import exports, plot
from rtp_llm_mori.tools.bench.table import BENCH_TABLE
from tests.commands import all_end
from tests.tuning.commands import FLAGS, Command, on_a_full_disk, run, small_config

VERSION_1 = Path(__file__).with_name("results_v1.json")
BALANCED = ("bench", *FLAGS, "--routing", "balanced")


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(folder, name):
    return [row[name] for row in read_csv(folder / "results.csv")]


def test_rows_record_the_phases_and_what_really_ran(tmp_path):
    layer = ("--device", "cpu", "--shape", "32,32,8,2", "--ep_size", 2, "--max_tokens_per_rank", 8)
    tuning = tmp_path / "tuning.json"
    assert run("tune", *layer, "--router", "laned", "--executor", "geared", "--tokens", 8, "--out", tuning).status == 0
    flags = ("--tokens", 2, 16, "--routing", "balanced", 9, "--tuning_file", tuning, "--aiconfigurator")
    result = run("bench", *layer, *flags, "--out", tmp_path, FAKE_BALANCE_EXPERT="1")
    assert result.status == 0 and "LanedRouter + GearedExperts, tuned" in result.out and "4/4" in result.err
    assert re.search("total us +noise +dispatch", result.out)
    small, balanced, _, skewed = read_csv(tmp_path / "results.csv")

    times = ("total_us", "dispatch_us", "experts_us", "combine_us", "rounds", "tuned", "timing")
    assert [small[name] for name in times] == ["13000", "4000", "8000", "1000", "1", "False", "eager"]
    assert [balanced[name] for name in times] == ["18000", "4000", "10000", "4000", "2", "True", "eager"]
    assert balanced["settings"] == '{"lanes": {"count": 2}, "gear": {"name": "better"}}'
    assert (balanced["example-moe"], balanced["card"]) == ("1.0", "cpu")
    loads = ("busiest_rank_pairs", "active_experts", "busiest_expert_tokens")
    assert [balanced[name] for name in loads] == ["32", "8", "8"]
    assert skewed["routing"] == "skew_9" and int(skewed["busiest_expert_tokens"]) > 16
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")

    planned = read_csv(tmp_path / "moe_perf.csv")[1]
    names = ("moe_dtype", "num_tokens", "topk", "num_experts", "moe_ep_size", "distribution", "latency")
    assert [planned[name] for name in names] == ["bfloat16", "32", "2", "8", "2", "balanced", "10"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_failures_are_recorded_and_the_run_goes_on(tmp_path, ranks):
    flags = ("--ep_size", ranks, "--tokens", 1, 2, 3, 4, 5, "--stall_s", 4, "--out", tmp_path / "first")
    result = run(*BALANCED, *flags, EXAMPLE_MISHAPS="2:raise 3:crash 4:stall")
    assert result.status == 1
    assert column(tmp_path / "first", "status") == ["ok", "unexpected", "unexpected", "unexpected", "ok"]
    _, raised, crashed, stalled, _ = column(tmp_path / "first", "reason")
    assert "ZeroDivisionError" in raised and stalled == "stalled for 4 s"
    assert ("status -9" if ranks == 1 else "a rank died") in crashed

    before = (tmp_path / "first/results.json").read_bytes()
    assert run("bench", "--replay", tmp_path / "first", "--out", tmp_path / "second").status == 0
    assert column(tmp_path / "second", "tokens") == ["2", "3", "4"]
    assert set(column(tmp_path / "second", "ep_size")) == {str(ranks)}
    assert "another folder" in run("bench", "--replay", tmp_path / "first", "--out", tmp_path / "first").err
    assert (tmp_path / "first/results.json").read_bytes() == before


def test_known_limits_keep_their_rows_and_get_no_other_timing(tmp_path):
    flags = ("--shape", "16,16,4,2", "--format", "mxfp4", "--timing", "graph", "eager", "--tokens", 2)
    assert run(*BALANCED, *flags, "--out", tmp_path).status == 0
    assert column(tmp_path, "status") == ["known limit", "ok", "known limit", "known limit"]
    assert [bool(us) for us in column(tmp_path, "total_us")] == [False, True, False, False]
    uncapturable, _, odd, _ = column(tmp_path, "reason")
    assert "cannot be captured" in uncapturable and "multiples of 32" in odd


@pytest.fixture
def load_file(tmp_path):
    """A dense layer, an even one, one whose second rank has three quarters, and one whose first has all."""
    counts = [[0] * 4, [5] * 4, [10, 0, 20, 10], [7, 7, 0, 0]]
    (tmp_path / "traffic.json").write_text(json.dumps({"logical_count": counts}))
    return tmp_path / "traffic.json"


RECORDED = ("--device", "cpu", "--shape", "32,32,4,2", "--executor", "torch", "--tokens", 200, "--load_file")


def test_a_recorded_load_is_replayed(tmp_path, load_file):
    words = ("bench", *RECORDED, load_file, "--ep_size", 2, "--out", tmp_path)
    assert run(*words).status == 0 and run(*words, "--load_layer", 2, 3).status == 0
    median, lopsided = read_csv(tmp_path / "results.csv")
    assert (median["routing"], median["busiest_expert_tokens"]) == ("load_traffic_layer_2", "400")
    assert 570 < int(median["busiest_rank_pairs"]) < 630
    assert (lopsided["busiest_rank_pairs"], lopsided["active_experts"]) == ("800", "2")


def test_a_placement_levels_the_replayed_load(tmp_path, load_file):
    path = tmp_path / "placement.json"
    words = ("bench", *RECORDED, load_file, "--load_layer", 3, "--ep_size", 2, "--placement_file", path)
    for row in ([0, 2, 1, 3], [2, 3, 0, 1]):
        path.write_text(json.dumps({"physical_to_logical_map": [[0, 1, 2, 3]] * 3 + [row]}))
        assert run(*words, "--out", tmp_path).status == 0
    assert column(tmp_path, "busiest_rank_pairs") == ["400", "800"]


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load_layer 0", "has no load in layer 0"),
        ("--load_layer -1", "has no load in layer -1"),
        ("--shape 32,32,8,2", "of 4 experts, and this layer takes 2 of 8"),
    ],
)
def test_a_load_that_does_not_suit_is_refused(tmp_path, load_file, command, flags, message):
    result = run(command, *RECORDED, load_file, *flags.split(), "--out", tmp_path / "out")
    assert result.status == 1 and message in result.err and not (tmp_path / "out").exists()


def test_tuning_on_a_recorded_load_replaces_what_was_tuned_on_another(tmp_path, load_file):
    path = tmp_path / "tuning.json"
    assert run("tune", *RECORDED[:-1], "--out", path).status == 0
    assert run("tune", *RECORDED, load_file, "--load_layer", 3, "--out", path).status == 0
    assert [entry.load for entry in TUNING_FILE.read(path)] == ["load_traffic_layer_3"]


def test_the_roofline_counts_only_experts_in_use_and_rows_that_arrive():
    layer = RandomLayer(small_config(), MXFP4)
    case = LayerSpec(layer.config, probe(layer.device), Placement(5, 2, 1), layer.format, layer.dtype)
    share = RankLoad.of(torch.tensor([[0, 1], [3, 2], [3, -1], [2, 0]]), case.placement)
    assert share == RankLoad(rows=2, pairs=2, experts=1, busiest=2)
    moved, flops = least_work(case, layer.weights([3, 4]), share)
    assert (moved, flops) == (3 * (512 + 32) + 2 * 2 * 64, 2 * 2 * 3 * 32 * 32)
    assert Roofline(bytes_per_us=16, flops_per_us=1024).least_us(moved, flops) == 118


def test_a_wrong_result_gets_no_time(tmp_path):
    result = run(*BALANCED, "--executor", "hasty", "--tokens", 4, "--out", tmp_path)
    assert result.status == 1 and "unexpected: 32,32,5,2 bf16 balanced at 4 tokens: wrong result" in result.out
    assert column(tmp_path, "total_us") == [""]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_resumes_without_repeating_or_losing_a_row(tmp_path, stop):
    words = (*BALANCED, "--ep_size", 2, "--tokens", 1, 2, 3, "--out", tmp_path)
    table = tmp_path / "results.json"
    first = Command(*words, EXAMPLE_MISHAPS="2:stall", TMPDIR=str(tmp_path))
    workers = first.until(lambda _: table.exists() and BENCH_TABLE.read(table)[0].status == "ok")
    psutil.Process(first.process.pid).send_signal(stop)
    stopped = first.finish()
    assert all_end(workers) and [row.status for row in BENCH_TABLE.read(table)] == ["ok", "pending", "pending"]
    if stop != signal.SIGKILL:
        assert column(tmp_path, "status")[0] == "ok" and not list(tmp_path.glob("rtp-llm-mori-*"))
        assert "2 of 3 cases are pending; run the same command again" in stopped.err
    resumed = run(*words, EXAMPLE_MISHAPS="1:crash")
    assert resumed.status == 0 and "cases to run: 2; 1 more" in resumed.err
    assert column(tmp_path, "tokens") == ["1", "2", "3"]


def on_a_busy_device():
    gpu_busy.require_idle = mock.Mock(side_effect=ValueError("another job is using it"))


def test_a_worker_that_cannot_start_blames_no_case(tmp_path):
    result = run(*BALANCED, "--tokens", 1, "--out", tmp_path, prepare=on_a_busy_device)
    assert "\nrtp-llm-mori: error: another job" in result.err
    assert result.status == 1 and column(tmp_path, "status") == ["pending"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 32,32,4,2 --out {file}", "a file; name a folder"),
        ("--shape 32,32,4,2 --out {folder}/new --ep_size 65", "--ep_size is 65"),
        ("--replay {folder} --out {folder}/new", "which has no results.json"),
        ("--replay {folder} --out {folder}/new --executor torch", "as they were recorded"),
    ],
)
def test_bad_flags_get_one_line_and_leave_nothing(tmp_path, flags, message):
    result = run("bench", *flags.format(file=VERSION_1, folder=tmp_path).split())
    assert (result.status, result.err.count("\n"), list(tmp_path.iterdir())) == (1, 1, []) and message in result.err


def quick(folder, *flags, **options):
    return run(*BALANCED, "--tokens", 1, "--aiconfigurator", *flags, "--out", folder, **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert quick(folder).status == 0
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


@pytest.mark.parametrize("beside_a_table", [False, True])
@pytest.mark.parametrize("name", ["results.json", "results.csv", "results.png", "moe_perf.csv"])
def test_a_foreign_file_is_refused_before_anything_runs(tmp_path, finished, name, beside_a_table):
    if beside_a_table:
        shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("my,own\n1,2\n")
    before, result = contents(tmp_path), quick(tmp_path, "--tokens", 2)
    assert (result.status, contents(tmp_path)) == (1, before) and name in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize("edit", [lambda text: text + "a note\n", lambda text: text.replace(",ok,", ",ok,my note")])
def test_a_csv_that_the_user_has_added_to_is_not_replaced(tmp_path, finished, edit):
    (path := tmp_path / "results.csv").write_text(edit((finished / "results.csv").read_text()))
    with pytest.raises(FileExistsError, match="move it"):
        exports.write_csv(BENCH_TABLE.read(finished / "results.json"), path)


def test_files_keep_their_permissions_and_links(tmp_path, finished):
    real, linked = shutil.copytree(finished, tmp_path / "real"), tmp_path / "linked"
    linked.mkdir()
    for name in (before := contents(real)):
        (real / name).chmod(0o640)
        (linked / name).symlink_to(real / name)
    assert quick(linked, "--tokens", 2).status == 0 and contents(real).keys() == before.keys()
    for name, content in contents(real).items():
        assert content != before[name] and (real / name).stat().st_mode & 0o777 == 0o640


def test_a_full_disk_is_an_error_and_leaves_the_files_whole(tmp_path, finished):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    result = quick(tmp_path, "--tokens", 2, prepare=on_a_full_disk)
    assert result.status == 1 and "could not save" in result.err and contents(tmp_path) == contents(finished)


def test_saving_costs_no_more_than_a_share_of_the_time(tmp_path, monkeypatch):
    clock, written = SimpleNamespace(now=0), []

    def write(path, entries):
        written.append(len(entries))
        clock.now += len(entries) / 10

    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: clock.now))
    table = store.Store(SimpleNamespace(write=write), tmp_path / "table", str)
    for entry in range(4000):
        clock.now += 1
        table.add([entry])
    table.save()
    assert written[:32] == list(range(1, 33)) and written[-1] == 4000 and sum(written) < 3 * 4000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stall_s 99999999999", "from 1 to 1000000"),
        ("--tokens 99999999999", "from 1 to 16777216"),
        ("--routing nan", "a number from 0 to 100"),
        ("--routing 1e300", "a number from 0 to 100"),
        (f"--routing {'1 ' * 200} --tokens {'1 ' * 200}", "40000 cases"),
        ("--hidden_size 1048576 --intermediate_size 1048576", "use a smaller shape"),
        ("--hidden_size 1048576 --tokens 16777216", "fewer tokens"),
    ],
    ids=range(7),
)
def test_absurd_sizes_are_refused(tmp_path, flags, message):
    result = quick(tmp_path, *flags.split())
    assert result.status and message in result.out + result.err and "Traceback" not in result.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"hidden_size": 32,', "", "lacks hidden_size"),
        ('"moe_k": 2', '"moe_k": 2, "colour": 1', "colour"),
        ('"moe_k": 2', '"moe_k": NaN', "must be finite"),
        ('"moe_k": 2', f'"moe_k": {"[" * 500}{"]" * 500}', "nests more than"),
        ('"bf16"', '"bf17"', "format is 'bf17'"),
        ('"tokens": 2', '"tokens": -2', "no case has -2 tokens"),
        ('"total_us": 119', f'"total_us": {10**400}, "noise_us": 1', "must be finite"),
    ],
    ids=range(7),
)
def test_a_damaged_table_is_refused_by_name(tmp_path, old, new, message):
    (path := tmp_path / "results.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"not a usable bench table.*{message}"):
        BENCH_TABLE.read(path)


def test_the_planner_gets_the_latest_of_rows_that_it_cannot_tell_apart(tmp_path):
    row, _ = BENCH_TABLE.read(VERSION_1)
    later = replace(row, measurement=replace(row.measurement, executor="TritonExperts", experts_us=7.0))
    exports.write_for_planner([row, later], tmp_path / "moe_perf.csv")
    assert [planned["latency"] for planned in read_csv(tmp_path / "moe_perf.csv")] == ["0.007"]


def test_rows_that_differ_only_in_an_option_are_separate_curves(tmp_path):
    row, _ = BENCH_TABLE.read(VERSION_1)
    problem = replace(row.case.problem, options=row.case.problem.options | {"max_tokens_per_rank": 3})
    plot.draw([row, replace(row, case=replace(row.case, subject=problem))], tmp_path / "results.svg")
    assert "max_tokens_per_rank=3" in (tmp_path / "results.svg").read_text()


def test_a_version_1_table_opens_and_formulas_stay_text(tmp_path):
    row, failed = BENCH_TABLE.read(VERSION_1)
    assert (row.case.tokens, row.measurement.executor, failed.status) == (2, "TorchExperts", "known limit")
    hostile = replace(failed.case, subject=replace(failed.case.problem, model="=cmd()"))
    exports.write_csv([replace(failed, case=hostile, reason='@SUM(1),\n"x"')], tmp_path / "results.csv")
    assert (column(tmp_path, "model"), column(tmp_path, "reason")) == (["'=cmd()"], ['\'@SUM(1),\n"x"'])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_installed_command_times_a_layer(tmp_path, device):
    flags = f"--shape 256,256,8,2 --tokens 4 --routing skewed --device {device} --allow_busy --out {tmp_path}"
    subprocess.run([sys.executable, "-m", "rtp_llm_mori", "bench", *flags.split()], check=True, timeout=200)
    (row,) = BENCH_TABLE.read(tmp_path / "results.json")
    assert row.case.timing == {"cpu": "eager", "cuda": "graph"}[device] and row.measurement.busiest_rank_pairs == 8
