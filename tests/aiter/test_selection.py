"""When AITER is chosen, and what it says when it is not."""

import sys
from types import ModuleType

import pytest
import torch

from rtp_llm_mori import FusedMoeFactory, MoeConfig
from rtp_llm_mori.executors.aiter import AITER_EXECUTORS, RocmExpertsBf16, RocmExpertsFp4PerGroup, library
from rtp_llm_mori.formats import FORMATS_BY_NAME, Quantization
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import EXECUTORS, choose
from tests.aiter.cards import on_both_doubles, pretend_card
from tests.aiter.double import Double
from tests.mori.double import needs_wheel
from tests.ranks import run_ranks
from tests.reference import random_weights, shard

DEEPSEEK = {"hidden_size": 7168, "intermediate_size": 2048, "expert_num": 256, "moe_k": 8}


@pytest.fixture
def install(monkeypatch):
    def forget():
        library.why_unusable.cache_clear()
        library.load.cache_clear()

    def install(modules):
        forget()
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)

    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that Triton takes a pretended card
    install(Double().modules())
    yield install
    forget()


def layer(format="bf16", arch="gfx950", dtype=torch.bfloat16, bias=False, ranks=8, rank=0, **fields):
    config = MoeConfig(**DEEPSEEK | fields)
    return LayerSpec(
        config, pretend_card(arch), Placement(config.expert_num, ranks, rank), FORMATS_BY_NAME[format], dtype, bias
    )


def refusal(case):
    """AITER's one sentence, when the next executor has taken the case."""
    strategy = choose(case)
    assert strategy.executor is EXECUTORS[len(AITER_EXECUTORS)]
    (said,) = [reason for reason in strategy.refusals if reason.startswith("Rocm")]
    return said


def tuned(quant_type="per_1x128", dtype=torch.float8_e4m3fn, **cells):
    shape = {"cu_num": 256, "token": 4, "model_dim": 7168, "inter_dim": 2048, "expert": 32, "topk": 8}
    kind = {"q_type": f"QuantType.{quant_type}", "q_dtype_a": dtype, "q_dtype_w": dtype}
    return Double(tuned_rows=(shape | kind | {"kernelName1": "", "kernelName2": ""} | cells,)).modules()


def chosen_on_gfx950():
    on_both_doubles("gfx950")
    config = MoeConfig(
        hidden_size=256, intermediate_size=256, expert_num=4, moe_k=2, use_mori_ep=True, fp4_activations=True
    )
    with FusedMoeFactory(config.replace(max_tokens_per_rank=8)) as factory:
        for format in ("mxfp4", "bf16"):
            factory.create(shard(random_weights(config, format), factory.local_experts))
        return [moe.strategy.explain().partition("\n")[0] for moe in factory.layers]


@needs_wheel
def test_gfx950_with_use_mori_ep_pairs_the_mori_router_with_aiter():
    pairs = [
        "MoriEpFp4Strategy (MoriEpIntranodeRouter + RocmExpertsFp4PerGroup, sending mxfp4)",
        "RocmEpNormalStrategy (MoriEpIntranodeRouter + RocmExpertsBf16)",
    ]
    assert run_ranks(2, chosen_on_gfx950) == [pairs, pairs]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("bf16", "RocmExpertsBf16"),
        ("fp8_block", "RocmExpertsFp8PerBlock, sending fp8_block"),
        ("fp8_channel", "RocmExpertsFp8PerChannel, sending fp8_token"),
    ],
)
def test_it_is_the_default_where_it_keeps_the_checkpoints_precision(install, arch, format, expected):
    assert str(choose(layer(format, arch))) == f"TorchDistributedRouter + {expected}"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (layer(arch="gfx90a"), "not gfx90a"),
        (layer("mxfp4", "gfx942", fp4_activations=True), "needs gfx950"),
        (layer("mxfp4"), "would round activations to FP4"),
        (layer("fp8_block", dtype=torch.float16), "torch.float16"),
        (layer(bias=True), "biases"),
        (layer(swiglu_limit=10), "swiglu_limit"),
        (layer(activation="gelu"), "gelu"),
        (layer("mxfp4", activation="gpt_oss", fp4_activations=True), "gpt_oss"),
        (layer(hidden_size=2880), "2880"),
        (layer(ranks=2), "32-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_next_executor_takes_what_aiter_would_get_wrong(install, case, words):
    assert words in refusal(case)


def test_naming_it_accepts_lower_precision_but_not_a_wrong_result(install):
    assert choose(layer("mxfp4", executor="AITER")).executor is RocmExpertsFp4PerGroup
    with pytest.raises(ValueError, match="drop biases"):
        choose(layer("mxfp4", executor="aiter", bias=True))


@pytest.mark.parametrize(
    "modules",
    [Double(has_flydsl=False).modules(), tuned("per_1x32", torch.float4_e2m1fn_x2, ksplit=2)],
    ids=["CK", "tuned"],
)
def test_fp4_whose_precision_follows_the_row_count_is_not_the_default_and_gets_plain_rows(install, modules):
    assert choose(layer("mxfp4", fp4_activations=True)).wire.quantization is Quantization.MXFP4
    install(modules)
    assert "large batches only" in refusal(layer("mxfp4", fp4_activations=True))
    assert choose(layer("mxfp4", executor="aiter")).wire is None


@pytest.mark.parametrize("cells", [{"flat": "1.0"}, {"kernelName1": "flydsl_mxmoe_g1"}])
def test_tuned_kernels_that_ignore_the_mask_are_refused_on_every_rank(install, cells):
    install(tuned(**cells))
    for rank in (0, 7):  # with 33 experts and with 32
        assert "cannot skip" in refusal(layer("fp8_block", expert_num=257, rank=rank))
    assert choose(layer("fp8_block", ranks=16)).executor.name == "aiter"


@pytest.mark.parametrize("cells", [{"xbf16": 1}, {"kernelName1": "_ZN5aiter59fmoe_stage1_bf16_blockscale"}])
def test_tuned_kernels_that_would_misread_fp8_rows_get_plain_ones(install, cells):
    install(tuned(**cells))
    strategy = choose(layer("fp8_block"))
    assert (strategy.executor.name, strategy.wire) == ("aiter", None)


def other_package():
    module = ModuleType("aiter")
    module.__path__ = []
    return {"aiter": module}


def changed(name, value):
    modules = Double().modules()
    setattr(modules["aiter.fused_moe"], name, value)
    return modules


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        (other_package(), "PyPI's asyncio library"),
        (Double(version="0.1.7.post2.dev18").modules(), "0.1.7.post2.dev18 is too old"),
        (changed("fused_moe", lambda x, w1, w2, weights, ids: x), "takes no expert_mask"),
        (changed("AITER_CONFIGS", None), "does not load (AttributeError"),
    ],
    ids=["PyPI", "old", "signature", "broken"],
)
def test_an_incompatible_library_is_refused(install, monkeypatch, modules, words):
    monkeypatch.delitem(sys.modules, "aiter.fused_moe")
    install(modules)
    assert words in refusal(layer())


@pytest.mark.parametrize(
    ("version", "is_named"),
    [("0.1.20.post1", False), ("0.1.21.dev46+ge4048607a", False), ("0.1.17.dev79", True), ("0.1.dev1+gabc", True)],
)
def test_an_untested_version_is_named_once(install, monkeypatch, version, is_named):
    warnings = []
    monkeypatch.setattr(library._log, "warning", warnings.append)
    install(Double(version=version).modules())
    assert choose(layer()).executor is choose(layer()).executor is RocmExpertsBf16
    assert [f"AITER {version} is untested" in warning for warning in warnings] == [True] * is_named


def test_scratch_covers_aiters_buffers_and_stops_growing_where_calls_are_split():
    small, large, larger = (RocmExpertsBf16.scratch_bytes(layer(max_tokens_per_rank=n)) for n in (128, 4096, 65536))
    assert small > 1024 * 2 * (7168 + 9 * 2048)  # its result, and the activations of every slot
    assert small < large == larger
