"""`experts_implementation="rtp_llm_mori"` on a model that stock Transformers has loaded."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
from transformers import FineGrainedFP8Config
from transformers.distributed import DistributedConfig
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from rtp_llm_mori.hosts.transformers import EXPERTS_IMPLEMENTATION
from rtp_llm_mori.hosts.transformers.model_config import experts_modules
from tests.ranks import run_ranks
from tests.transformers_host.checkpoints import (
    FAMILIES,
    assert_same_logits,
    random_tokens,
    small_checkpoint,
    stock_model,
)
from tests.transformers_host.quantized import random_fp8


def ours(folder, **options):
    return stock_model(folder, experts_implementation=EXPERTS_IMPLEMENTATION, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_stock_and_keeps_one_copy_of_the_weights(tmp_path, family):
    folder = small_checkpoint(tmp_path, family)
    model = ours(folder)
    modules = experts_modules(model).values()
    originals = [weakref.ref(parameter) for module in modules for parameter in module.parameters()]
    with torch.inference_mode():
        model(random_tokens(1, 1))
    assert_same_logits(model, stock_model(folder))
    assert not [original for original in originals if original() is not None]
    assert len({module.moe_factory for module in modules}) == 1


def test_changes_count_until_the_first_call_and_raise_after_it(tmp_path):
    folder = small_checkpoint(tmp_path, dtype=torch.bfloat16)
    model, stock = stock_model(folder), stock_model(folder).float()
    model.set_experts_implementation(EXPERTS_IMPLEMENTATION)
    stock.model.layers[0].block_sparse_moe.experts.down_proj.data *= 2
    model.float().load_state_dict(stock.state_dict())
    assert_same_logits(model, stock)
    assert_same_logits(torch.compile(model, backend="eager", fullgraph=True), stock)

    with pytest.raises(RuntimeError, match="gave its weights"):
        model.save_pretrained(tmp_path / "copy")
    with pytest.raises(RuntimeError, match="gave its weights"):
        model.load_state_dict(stock.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"autograd|backward"):
        model(random_tokens(1, 3)).logits.sum().backward()
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match="gave its weights"):
        model(random_tokens(1, 3))
    with pytest.raises(RuntimeError, match="when loading"):
        model.half()


def test_a_refused_model_keeps_its_weights(tmp_path):
    folder = small_checkpoint(tmp_path, hidden_act="mish")
    model = ours(folder)
    with pytest.raises(ValueError, match="inference only"):
        model.train()(random_tokens(1, 3))
    with pytest.raises(ValueError, match="Mish"):
        model.eval()(random_tokens(1, 3))
    model.set_experts_implementation("eager")
    assert_same_logits(model, stock_model(folder))


def test_the_hosts_fp8_experts_keep_their_scales(tmp_path):
    folder = small_checkpoint(tmp_path, "qwen3_moe", hidden_size=256, moe_intermediate_size=128)
    model, stock = ours(folder), stock_model(folder)
    replace_with_fp8_linear(model, [".*self_attn", "lm_head"], FineGrainedFP8Config())
    for path, module in experts_modules(model.eval()).items():
        for name in ("gate_up_proj", "down_proj"):
            plain = getattr(stock.get_submodule(path), name)
            codes, scale, plain.data = map(
                torch.stack, zip(*(random_fp8(e.shape, "per_block") for e in plain), strict=True)
            )
            module.load_state_dict({name: codes, f"{name}_scale_inv": scale}, strict=False, assign=True)
    assert_same_logits(model, stock)


def check_in_a_job(folder):
    if dist.get_rank() == 0:
        assert_same_logits(ours(folder), stock_model(folder))
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    has_ep_size = hasattr(DistributedConfig, "ep_size")
    split = {"ep_size": 2, "tp_plan": {}} if has_ep_size else {"enable_expert_parallel": True}
    model = ours(folder, distributed_config=DistributedConfig(tp_size=2, **split))
    with pytest.raises(ValueError, match="split this model over ranks"):
        model(random_tokens(1, 3))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the host would want a GPU for each rank")
def test_it_involves_no_other_rank_and_refuses_the_hosts_own_parallelism(tmp_path):
    run_ranks(2, check_in_a_job, small_checkpoint(tmp_path, "qwen3_moe"))
