"""Ranks whose checkpoints differ in any part are refused, and ranks whose copies only look different are not."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from rtp_llm_mori import Coordinator, PeerError, agree_on_checkpoint
from rtp_llm_mori.utils import digests
from tests.ranks import run_ranks

TENSORS = {f"experts.{n}.weight": torch.arange(8192.0) + n for n in range(4)}
SETTINGS = {"rms_norm_eps": 1e-5, "hidden_size": 64}


def saved(folder, tensors=TENSORS, settings=SETTINGS, shards=1, **style):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings, **style))
    for shard in range(shards):
        save_file(dict(list(tensors.items())[shard::shards]), folder / f"model-{shard}.safetensors")
    return list(folder.iterdir())


def with_one_value_changed(index):
    return TENSORS | {"experts.2.weight": TENSORS["experts.2.weight"].index_fill(0, torch.tensor(index), -1)}


def compared(root):
    coordinator, stale = Coordinator(None, 30), dist.get_rank() == 1
    folders = (root / f"{dist.get_rank()}-{n}" for n in range(99))

    def agree(**changes):
        agree_on_checkpoint(coordinator, saved(next(folders), **changes if stale else {}))

    agree(shards=3, settings=SETTINGS | {"transformers_version": "5"}, indent=2, sort_keys=True)
    for changes, name in [
        ({"settings": SETTINGS | {"rms_norm_eps": 1e-6}}, "rms_norm_eps of config.json"),
        ({"tensors": with_one_value_changed(2000)}, "experts.2.weight"),
        ({"tensors": TENSORS | {"extra": torch.ones(1)}}, "extra"),
    ]:
        with pytest.raises(ValueError, match=f"rank 1 differs from rank 0's in {name};"):
            agree(**changes)
    with mock.patch.object(digests, "_BUDGET", 1):
        agree(shards=2)
        for index in (0, 4096, 8191):
            with pytest.raises(ValueError, match=r"experts\.2\.weight"):
                agree(tensors=with_one_value_changed(index))
    with mock.patch.object(digests, "_spans", side_effect=AssertionError("one copy was read")):
        agree_on_checkpoint(coordinator, (root / "shared").iterdir(), {"gate": torch.ones(3).bfloat16()})
    with pytest.raises(ValueError, match="gate as loaded"):
        agree_on_checkpoint(coordinator, replicated={"gate": torch.ones(3).bfloat16() + stale})
    files = sorted(saved(next(folders)))
    if stale:
        files[-1].write_bytes(files[-1].read_bytes()[:20])
    with pytest.raises(ValueError if stale else PeerError, match="truncated or damaged"):
        agree_on_checkpoint(coordinator, files)


def test_any_difference_that_matters_is_named_on_every_rank(tmp_path):
    saved(tmp_path / "shared")
    run_ranks(3, compared, tmp_path)
