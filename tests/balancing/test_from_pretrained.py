"""The manual's way from a recording to a placed model."""

from unittest import mock

import pytest
import torch.distributed as dist

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.balancing.files import read_load
from rtp_llm_mori.cli.main import main
from rtp_llm_mori.hosts.transformers.hub import ModelFiles
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import assert_same_logits, small_checkpoint, stock_model


def record_plan_and_place(folder, shorter):
    load, placement, stock = folder.parent / "load.json", folder.parent / "placement.json", stock_model(folder)
    model = from_pretrained(folder, device="cpu", save_load_file=str(load))
    with model.moe_factory:
        assert_same_logits(model, stock)
    if dist.get_rank() == 0:
        assert read_load(load).sum(1).tolist() == [0, *[2 * 22 * stock.config.num_experts_per_tok] * 2]
        assert main(f"balance --load_file {load} --ep_size 2 --redundant_expert 2 --out {placement}".split()) == 0
    dist.barrier()

    options = {"device": "cpu", "placement_file": str(placement), "redundant_expert": 2}
    model = from_pretrained(folder, **options)
    with model.moe_factory as factory:
        assert [(layer.number, len(layer.executor.down)) for layer in factory.layers] == [(1, 5), (2, 5)]
        assert_same_logits(model, stock)
    no_weights = mock.patch.object(ModelFiles, "weight_files", side_effect=AssertionError)
    with no_weights, pytest.raises(ValueError, match="it has 3 layers, and this model has 2"):
        from_pretrained(shorter, **options)


def test_a_recorded_load_places_the_same_model_and_no_other(tmp_path):
    folders = [small_checkpoint(tmp_path / str(layers), "deepseek_v3", num_hidden_layers=layers) for layers in (3, 2)]
    run_ranks(2, record_plan_and_place, *folders)
