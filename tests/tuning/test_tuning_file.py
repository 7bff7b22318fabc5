"""What a factory makes of a tuning file."""

import json
import logging
from dataclasses import asdict, replace
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.kernels.gemm.heuristics import Tile
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.strategy.tuned import fastest
from rtp_llm_mori.strategy.tuning_file import TUNING_FILE, read_entries
from rtp_llm_mori.utils.versions import kernel_libraries
from tests.ranks import run_ranks, try_ranks
from tests.tuning.commands import small_config, with_plugin

VERSION_1 = Path(__file__).with_name("tuning_v1.json")
(ENTRY,) = TUNING_FILE.read(VERSION_1)
PLAIN = replace(ENTRY, router="torch_distributed", executor="torch", router_settings={}, executor_settings={})


def start(folder, files, options):
    """Each rank saves its own list of entries, brought up to this machine's versions, under a name of its own."""
    with_plugin()
    log, handler = logging.getLogger("rtp_llm_mori"), BufferingHandler(100)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    path, entries = folder / f"{dist.get_rank()}.json", files[dist.get_rank() % len(files)]
    if entries is not None:
        current = [replace(it, versions=kernel_libraries()) if it.versions == ENTRY.versions else it for it in entries]
        TUNING_FILE.write(path, current)
    layer = RandomLayer(small_config(**options, tuning_file="" if entries is None else str(path)))
    with FusedMoeFactory(layer.config) as factory:
        moe = factory.create(layer.weights(factory.local_experts))
        gears = [moe.executor.settings(2 * tokens).get("gear") for tokens in (4, 5, 8, 10)]
        said = "\n".join(record.getMessage() for record in handler.buffer)
        return moe.strategy.pair, [gear and gear.name for gear in gears], said


def test_an_entry_serves_its_bucket_and_the_start_up_line_says_so(tmp_path):
    first, second = run_ranks(2, start, tmp_path, [[ENTRY]], {})
    assert first[:2] == second[:2] == (("laned", "geared"), ["usual", "better", "better", "usual"])
    assert "0.json: applied at 8 tokens a rank" in first[2]


def test_stale_and_foreign_entries_are_reported_and_not_used(tmp_path):
    stale = replace(ENTRY, versions=ENTRY.versions | {"torch": "2.1"})
    foreign = replace(ENTRY, key=ENTRY.key | {"device": "AMD Instinct MI300X"})
    _, gears, said = run_ranks(2, start, tmp_path, [[stale, foreign]], {})[0]
    assert set(gears) == {"usual"} and "nothing applies" in said
    assert "1 stale, from torch 2.1 (here" in said and "1 foreign, for device AMD Instinct MI300X (here cpu)" in said


def test_the_file_chooses_the_strategy_unless_an_option_does(tmp_path):
    files = [[ENTRY, replace(PLAIN, us=5000)]]
    assert run_ranks(2, start, tmp_path, files, {})[0][0] == ("torch_distributed", "torch")
    pair, gears, said = run_ranks(2, start, tmp_path, files, {"executor": "geared"})[0]
    assert pair == ("laned", "geared") and "better" in gears and "the fastest was torch_distributed + torch" in said


def test_upper_case_values_and_a_later_duplicate_count(tmp_path):
    later = replace(ENTRY, key=ENTRY.key | {"format": "BF16"}, executor="Geared")
    files = [[replace(ENTRY, executor_settings={"gear": {"name": "lopsided"}}), later]]
    assert run_ranks(2, start, tmp_path, files, {})[0][1][2] == "better"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([[ENTRY], [replace(ENTRY, router_settings={})]], "router_settings in the tuning file's entry for laned"),
        ([[ENTRY], [ENTRY, PLAIN]], "'absent' on rank 0, 'present' on rank 1"),
        ([[ENTRY], None], "'present' on rank 0, 'absent' on rank 1"),
        ([[replace(ENTRY, executor_settings={"gear": {"name": "top"}})]], "at 8 tokens: there is no gear top"),
        ([[replace(ENTRY, executor_settings={"tile": {}})]], "has no knob 'tile'"),
        ([[replace(ENTRY, router_settings={"lanes": {"count": "2"}})]], "count is '2'; it must be of type int"),
        ([[replace(ENTRY, router_settings={"lanes": {"count": True}})]], "count is True"),
        ([[replace(ENTRY, router_settings={"lanes": {"width": 2}})]], "has no field 'width'"),
        ([[replace(ENTRY, router_settings={"lanes": 2})]], "it must be a JSON object"),
    ],
)
def test_every_rank_refuses_a_disagreement_or_a_bad_setting(tmp_path, files, message):
    assert all(message in outcome.error for outcome in try_ranks(2, start, tmp_path, files, {}))


def document(**changes):
    return json.dumps({"kind": "tuning file", "version": 1, "entries": [asdict(ENTRY) | changes]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        (document()[:200], "line 1 column"),
        ("[]", 'does not say "kind"'),
        ('{"kind": "tuning file", "version": 3}', "its version is 3"),
        ('{"kind": "tuning file", "version": 1, "entries": [{}]}', "in entry 1, Entry lacks key"),
        (document(tokens=0), "tokens is 0"),
        (document(tokens="8"), "tokens is '8'"),
        (document(us=float("nan")), "us is nan"),
        (document(us=0), "a time must be positive"),
    ],
)
def test_a_damaged_file_is_a_clear_error(tmp_path, text, message):
    (path := tmp_path / "tuning.json").write_text(text)
    with pytest.raises(ValueError, match=f"tuning.json is not a usable tuning file: .*{message}"):
        FusedMoeFactory(small_config(tuning_file=str(path)))


def test_a_missing_file_is_a_clear_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tuning_file is .*absent\.json"):
        FusedMoeFactory(small_config(tuning_file=str(tmp_path / "absent.json")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (path := tmp_path / "настройки.json").write_text(f"\n{VERSION_1.read_text()}\n", encoding, newline="\r\n")
    assert read_entries(str(path)) == [ENTRY]
    assert (ENTRY.tokens, ENTRY.us, ENTRY.executor_settings) == (8, 9000, {"gear": {"name": "better"}})


def test_reading_writes_nothing(tmp_path):
    TUNING_FILE.write(path := tmp_path / "tuning.json", [ENTRY])
    before = (tmp_path.stat().st_mtime_ns, path.stat().st_mtime_ns)
    layer = RandomLayer(small_config(tuning_file=str(path)))
    with FusedMoeFactory(layer.config) as factory:
        factory.create(layer.weights(factory.local_experts))
    assert (tmp_path.stat().st_mtime_ns, path.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("others", "wins"),
    [
        ([{"us": 8000}], True),
        ([{"us": 8950}], False),
        ([{"us": 8000, "noise_us": 1500}], False),
        ([{"us": 8000}, {"tokens": 1, "wrong": "a row is off"}], False),
        ([{"us": 10, "tokens": 1}], False),
    ],
)
def test_another_strategy_must_be_right_and_clearly_faster_at_the_same_buckets(others, wins):
    entries = [ENTRY, *(replace(PLAIN, **changes) for changes in others)]
    assert fastest(entries, [ENTRY.pair, PLAIN.pair]) == (PLAIN if wins else ENTRY).pair


def test_version_1_tiles_keep_their_meaning(tmp_path):
    tile = {"tokens": 128, "outputs": 64, "depth": 256, "warps": 4, "stages": 3, "widths": 2, "bands": 1}
    tile |= {"tokens_left": True, "descriptors": False, "persistent": False, "registers": 168}
    content = json.loads(VERSION_1.read_text())
    content["entries"][0] |= {"executor": "triton", "executor_settings": {"gate_up": tile, "down": {"depth": 128}}}
    (path := tmp_path / "tuning.json").write_text(json.dumps(content))
    (entry,) = read_entries(str(path))
    expected = Tile(128, 64, 256, 4, 3, tail_sizes=2, swap_ab=False, registers=168)
    assert entry.executor_settings == {"gate_up": asdict(expected), "down": {"block_k": 128}}
    TUNING_FILE.write(path, [entry])
    assert read_entries(str(path)) == [entry]
