"""Loading and generating on several ranks."""

import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText

from rtp_llm_mori import PeerError, from_pretrained
from rtp_llm_mori.hosts.transformers.hub import ModelFiles
from tests.mori import double
from tests.ranks import run_ranks, try_ranks
from tests.transformers_host.checkpoints import (
    assert_same_logits,
    assert_similar_logits,
    random_tokens,
    read_tensors,
    small_checkpoint,
    stock_model,
    write_tensors,
)
from tests.transformers_host.sweep import families, verdict
from tests.transformers_host.test_families import llama4_checkpoint


def answer(model, rank):
    """Ranks differ in batch, prompt length and answer length, and the third has no prompt."""
    batch, length, new_tokens = [(2, 9, 3), (1, 4, 8), (0, 1, 1)][rank]
    return model.generate(random_tokens(batch, length, seed=rank), max_new_tokens=new_tokens, do_sample=False)


def check_uneven_work(folders):
    rank = dist.get_rank()
    for folder in folders:
        model, stock = from_pretrained(folder, device="cpu", max_tokens_per_rank=7), stock_model(folder)
        with model.moe_factory as factory:
            assert {len(layer.executor.down) for layer in factory.layers} == {len(factory.local_experts)}
            assert_same_logits(model, stock)
            for turn in (rank, (rank + 1) % 3):
                tokens = answer(model, turn)
                assert len(tokens) == 0 if turn == 2 else torch.equal(tokens, answer(stock, turn))


def test_ranks_with_different_prompts_or_none_generate_what_stock_does(tmp_path):
    folders = [small_checkpoint(tmp_path / name, name) for name in ("deepseek_v3", "gpt_oss", "qwen3_5_moe_text")]
    two_experts = small_checkpoint(tmp_path / "few", num_local_experts=2)
    run_ranks(3, check_uneven_work, [*folders, two_experts])


def check_errors_while_running(folder):
    model, stock, rank = from_pretrained(folder, device="cpu"), stock_model(folder), dist.get_rank()
    if rank == 0:
        with pytest.raises(ValueError, match="max_nwe_tokens"):
            model.generate(random_tokens(1, 3), max_nwe_tokens=2)
    else:
        assert torch.equal(answer(model, 1), answer(stock, 1))
    with model.moe_factory.step(22):
        assert_same_logits(model, stock)

    past_the_vocabulary = 1000 * rank
    with pytest.raises(IndexError if rank else PeerError, match="index out of range"):
        model.generate(random_tokens(1, 3) + past_the_vocabulary, max_new_tokens=2)
    assert not model.moe_factory.in_step


def test_one_ranks_error_while_running_leaves_no_rank_waiting(tmp_path):
    run_ranks(2, check_errors_while_running, small_checkpoint(tmp_path))


def test_one_rank_goes_on_after_an_error_and_compiles_as_one_graph(tmp_path):
    folder = small_checkpoint(tmp_path)
    model, stock = from_pretrained(folder, device="cpu"), stock_model(folder)
    with pytest.raises(IndexError):
        model(random_tokens(1, 3) + 1000)
    assert_same_logits(model, stock)
    assert_same_logits(torch.compile(model, backend="eager", fullgraph=True), stock)


def check_errors_while_loading(good, damaged):
    rank = dist.get_rank()
    for folder, options, message in [
        (good / "absent", {}, "no folder"),
        (good, {"max_tokens_per_rank": -1}, "max_tokens_per_rank is -1"),
        (damaged, {}, "is truncated"),
    ]:
        with pytest.raises((OSError, ValueError) if rank else PeerError, match=message):
            from_pretrained(folder, device="cpu", **options) if rank else from_pretrained(good, device="cpu")

    # Each rank is slow at another stage, for longer than the timeout.
    name = ("weight_files", "read_json")[rank]
    method = getattr(ModelFiles, name)
    setattr(ModelFiles, name, lambda *args: time.sleep(4 / (rank + 1)) or method(*args))
    assert_same_logits(from_pretrained(good, device="cpu", timeout_s=3), stock_model(good))


def test_one_ranks_loading_error_reaches_all_and_slowness_is_not_an_error(tmp_path):
    good, damaged = small_checkpoint(tmp_path / "good"), small_checkpoint(tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 20)
    run_ranks(2, check_errors_while_loading, good, damaged)


def die_while_loading(folder):
    if dist.get_rank():
        ModelFiles.weight_files = lambda _: os._exit(3)
    from_pretrained(folder, device="cpu")


def test_a_rank_that_dies_while_loading_is_not_waited_for(tmp_path):
    assert "PeerError: lost contact" in try_ranks(2, die_while_loading, small_checkpoint(tmp_path))[0].error


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def check_own_group(folder):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    group = groups[dist.get_rank() > 0]
    assert_same_logits(from_pretrained(folder, device="cpu", group=group), stock_model(folder))
    before = bytes_read()
    model = from_pretrained(folder, device="cpu", group=group)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    return model.moe_factory.local_experts, bytes_read() - before


def test_a_rank_reads_only_its_share_of_its_groups_experts(tmp_path):
    folder = small_checkpoint(tmp_path, "mixtral", intermediate_size=1024)
    experts, read = zip(*run_ranks(3, check_own_group, folder), strict=True)
    assert experts == ([0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3], [4, 5, 6, 7])
    assert max(read[1:]) < 0.6 * read[0]


def check_over_mori(folder):
    device = double.install(arch="gfx942")
    model = from_pretrained(folder, device=device, use_mori_ep=True, executor="torch", max_tokens_per_rank=7)
    with model.moe_factory as factory:
        assert {type(layer.router).__name__ for layer in factory.layers} == {"MoriEpIntranodeRouter"}
        tokens = random_tokens(2, 5 + 4 * dist.get_rank())
        assert_similar_logits(model(tokens).logits, stock_model(folder)(tokens).logits)
        assert answer(model, dist.get_rank()).shape == [(2, 12), (1, 12)][dist.get_rank()]


@double.needs_wheel
def test_a_model_runs_over_mori(tmp_path):
    run_ranks(2, check_over_mori, small_checkpoint(tmp_path, "mixtral", torch.bfloat16, hidden_size=256))


def check_unusual_families(llama4, ernie, diffusion):
    rank = dist.get_rank()
    tokens = random_tokens(2, 5 + rank, seed=rank)
    # Only rank 1 sends tokens to ERNIE's vision experts.
    is_visual = {"moe_mm_token_type_ids": (tokens % 2).int()} if rank else {}
    for folder, inputs in [(llama4, {}), (ernie, is_visual), (diffusion, {"decoder_input_ids": tokens})]:
        model, stock = from_pretrained(folder, device="cpu"), AutoModelForImageTextToText.from_pretrained(folder)
        with model.moe_factory, torch.no_grad():
            ours, theirs = (it(input_ids=tokens, **inputs).logits for it in (model, stock))
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
            if rank == 0:
                model(input_ids=tokens, **inputs)
            model.moe_factory.drain()


@torch.no_grad()
def test_families_that_weigh_inputs_skip_experts_or_share_them_stay_in_step(tmp_path):
    folders = [tmp_path / family for family in ("ernie4_5_vl_moe", "diffusion_gemma")]
    if not {folder.name for folder in folders} <= set(families()):
        pytest.skip("this Transformers lacks one")
    assert all("matches" in verdict(folder.name, folder) for folder in folders)
    run_ranks(2, check_unusual_families, llama4_checkpoint(tmp_path / "llama4"), *folders)


def check_looped_layers(folder):
    model, tokens = from_pretrained(folder, device="cpu"), random_tokens(1, 5)
    with model.moe_factory as factory:
        assert len(factory.call_order) > len(factory.layers)
        if dist.get_rank() == 0:
            ours, theirs = (it(tokens, use_cache=False).logits for it in (model, stock_model(folder)))
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
        factory.drain()


@torch.no_grad()
def test_an_idle_rank_follows_a_model_that_repeats_layers(tmp_path):
    if "inkling2_loop_text" not in families():
        pytest.skip("this Transformers lacks it")
    assert "matches" in verdict("inkling2_loop_text", tmp_path)
    run_ranks(2, check_looped_layers, tmp_path)


def load_own_copy(folders):
    with pytest.raises(ValueError, match="ranks disagree on the checkpoint"):
        from_pretrained(folders[dist.get_rank()], device="cpu")


@pytest.mark.parametrize("differing", ["config", "weights"])
def test_ranks_with_different_checkpoints_are_refused(tmp_path, differing):
    changes = {"rms_norm_eps": 0.1} if differing == "config" else {}
    folders = [small_checkpoint(tmp_path / "first"), small_checkpoint(tmp_path / "second", **changes)]
    if differing == "weights":
        write_tensors(folders[1], {name: tensor * 2 for name, tensor in read_tensors(folders[1]).items()})
    run_ranks(2, load_own_copy, folders)
