"""Load and placement files, ours and SGLang's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from rtp_llm_mori import MoeConfig, check_placement
from rtp_llm_mori.balancing.files import read_load, write_load, write_placement

LOAD_V1, PLACEMENT_V1 = (Path(__file__).with_name(f"{name}_v1.json") for name in ("load", "placement"))
COUNTS = [[0] * 6, [900, 700, 100, 100, 100, 100], [10, 20, 30, 40, 500, 600]]
ROWS = [[0, 1, 2, 3, 3, 4, 5, 0], [0, 4, 5, 1, 1, 2, 3, 0], [0, 1, 5, 4, 2, 3, 4, 5]]
MODEL = MoeConfig(expert_num=6, layer_num=3, redundant_expert=2, placement_file=str(PLACEMENT_V1))


def test_stored_files_open_and_are_what_we_write(tmp_path):
    assert read_load(LOAD_V1).tolist() == COUNTS
    assert check_placement(MODEL, 2).tolist() == ROWS
    write_load(tmp_path / "load", np.array(COUNTS))
    write_placement(tmp_path / "placement", np.array(ROWS), 2)
    assert (tmp_path / "load").read_text() == LOAD_V1.read_text()
    assert (tmp_path / "placement").read_text() == PLACEMENT_V1.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sglangs_json_opens_however_it_was_saved(tmp_path, encoding):
    text = json.dumps({"logical_count": np.array(COUNTS, float).tolist()}, indent=1)
    (tmp_path / "load").write_text(text, encoding, newline="\r\n")
    assert read_load(tmp_path / "load").tolist() == COUNTS


@pytest.mark.parametrize("zipped", [True, False])
def test_sglangs_stacked_recordings_add_up_past_int32(tmp_path, zipped):
    stack = (torch.tensor(COUNTS, dtype=torch.int32) * 2**21).repeat(3, 1, 1)
    content = {"rank": 0, "logical_count": stack, "average_utilization_rate_over_window": None}
    torch.save(content, tmp_path / "load.pt", _use_new_zipfile_serialization=zipped)
    assert (read_load(tmp_path / "load.pt") == np.array(COUNTS) * 3 * 2**21).all()


def test_a_torch_file_runs_no_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"logical_count": Touches()}, tmp_path / "load.pt")
    with pytest.raises(ValueError, match="holds more than tensors"):
        read_load(tmp_path / "load.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "neither JSON nor a torch file"),
        ("[[1, 2]]", 'no "logical_count"'),
        (PLACEMENT_V1.read_text(), "it is a placement file"),
        ('{"version": 2, "logical_count": [[1]]}', "its version is 2"),
        ('{"logical_count": [[1, 2], [3]]}', "rows of one length"),
        ('{"logical_count": [["1"]]}', "not a table of numbers"),
        ('{"logical_count": [1, 2]}', r"shape \[2\]"),
        ('{"logical_count": [[1, -2]]}', "a count of -2"),
        ('{"logical_count": [[1, NaN]]}', "a count of nan"),
        (json.dumps({"logical_count": [[1]] * 1025}), "past 1024 layers"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_load_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "load").write_text(text)
    with pytest.raises(ValueError, match=f"load is not a usable load file: .*{cause}"):
        read_load(tmp_path / "load")


@pytest.mark.parametrize(
    ("fields", "ranks", "cause"),
    [
        ({"expert_num": 8}, 2, "places 6 experts, and this model has 8"),
        ({"layer_num": 4}, 2, "has 3 layers, and this model has 4"),
        ({}, 4, "planned for 2 ranks, and there are 4"),
        ({"redundant_expert": 0}, 2, "2 spare slots and redundant_expert is 0; set it to 2"),
        ({"redundant_expert": 7}, 2, "already holds every expert"),
        ({"placement_file": str(LOAD_V1)}, 2, "it is a load file"),
        ({"placement_file": "absent.json"}, 2, "no such file"),
        ({}, 1, "placement_file needs expert parallelism"),
        ({"placement_file": ""}, 1, "redundant_expert needs expert parallelism"),
    ],
)
def test_a_placement_for_something_else_is_refused_by_name(fields, ranks, cause):
    with pytest.raises(ValueError, match=cause):
        check_placement(MODEL.replace(**fields), ranks)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([0, 1, 2, 3, 3, 5, 5, 0], "layer 1 drops expert 4"),
        ([0, 1, 2, 3, 4, 5, 6, 0], "places 7 experts"),
        ([0, 1, 2, 3, 4, 5, -1, 0], "of expert ids"),
        ([0, 1, 2, 3, 4, 5, 0.5, 0], "of expert ids"),
    ],
)
def test_a_bare_map_is_checked_too(tmp_path, row, cause):
    (tmp_path / "map").write_text(json.dumps({"physical_to_logical_map": [ROWS[0], row, ROWS[2]]}))
    with pytest.raises(ValueError, match=cause):
        check_placement(MODEL.replace(placement_file=str(tmp_path / "map")), 2)


@pytest.mark.parametrize("text", ["notes", '{"logical_count": [[1]]}', PLACEMENT_V1.read_text()], ids=str.__len__)
def test_another_file_is_not_overwritten(tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match="name another file"):
        write_load(tmp_path / "other", np.array(COUNTS))
    assert (tmp_path / "other").read_text() == text
