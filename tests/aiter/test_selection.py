"""When AITER is chosen, and what it says when it is not."""

import sys
from types import ModuleType

import pytest
import torch

from rtp_llm_mori import FusedMoeFactory, MoeConfig
from rtp_llm_mori.executors.aiter import AITER_EXECUTORS, RocmExpertsBf16, RocmExpertsFp4PerGroup, library
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.strategy.select import EXECUTORS, choose
from tests.aiter.cards import on_both_doubles, pretend_card
from tests.aiter.double import Double
from tests.aiter.releases import Metadata, assembly, ck, ck_tile, flydsl, kernels, one_stage
from tests.mori.double import needs_wheel
from tests.ranks import run_ranks
from tests.reference import random_weights, shard

DEEPSEEK = {"hidden_size": 7168, "intermediate_size": 2048, "expert_num": 256, "moe_k": 8}
DEEPSEEK_V4 = {"intermediate_size": 3072, "expert_num": 384, "moe_k": 6, "swiglu_limit": 10}
GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "expert_num": 128, "moe_k": 4}
GPT_OSS |= {"activation": "gpt_oss", "bias": True}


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
    """What AITER's executors say, when the next one has taken the case."""
    strategy = choose(case)
    assert strategy.executor is EXECUTORS[len(AITER_EXECUTORS)]
    return " ".join(reason for reason in strategy.refusals if reason.startswith("Rocm"))


def tuned(kernels, release="0.1.20", tokens=None, experts=None):
    return Double(release=release, tuned={(tokens, experts, 8): kernels}).modules()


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
        (layer(activation="gpt_oss"), "gpt_oss"),
        (layer("mxfp4", **DEEPSEEK_V4), "for gpt_oss only"),
        (layer("mxfp4", **GPT_OSS, swiglu_limit=10), "would drop swiglu_limit"),
        (layer("mxfp4", **GPT_OSS, swiglu_alpha=1), "swiglu_alpha"),
        (layer(hidden_size=2880), "2880"),
        (layer(ranks=2), "32-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_next_executor_takes_what_aiter_would_get_wrong(install, case, words):
    assert words in refusal(case)


@pytest.mark.parametrize("release", ["0.1.20", "0.1.29"])
@pytest.mark.parametrize("executor", ["auto", "aiter"])
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (GPT_OSS, "RocmExpertsMxfp4Bf16"),
        (GPT_OSS | {"fp4_activations": True}, "RocmExpertsMxfp4Bf16"),  # FP4 rows are not padded
        (GPT_OSS | {"fp8_activations": True}, "RocmExpertsMxfp4Fp8"),
        (DEEPSEEK_V4 | {"fp8_activations": True}, "RocmExpertsMxfp4Fp8"),
        ({"fp8_activations": True}, "RocmExpertsMxfp4Fp8"),
        ({"fp4_activations": True}, "RocmExpertsFp4PerGroup, sending mxfp4"),
    ],
)
def test_mxfp4_activations_are_rounded_no_further_than_asked(install, release, executor, model, expected):
    install(Double(release=release).modules())
    assert str(choose(layer("mxfp4", executor=executor, **model))) == f"TorchDistributedRouter + {expected}"


def test_naming_it_accepts_fp4_activations_but_not_a_wrong_result(install):
    assert choose(layer("mxfp4", executor="AITER")).executor is RocmExpertsFp4PerGroup
    with pytest.raises(ValueError, match="drop biases"):
        choose(layer("fp8_block", executor="aiter", bias=True))
    with pytest.raises(ValueError, match="set fp8_activations"):
        choose(layer("mxfp4", executor="aiter", **DEEPSEEK_V4))


def test_biases_with_silu_run_only_in_releases_that_pass_them_on(install):
    case = layer("mxfp4", bias=True, fp8_activations=True)
    assert choose(case).executor.name == "aiter"
    install(Double(release="0.1.29").modules())
    assert "would drop biases" in refusal(case)


def test_a_release_that_cannot_be_steered_runs_plain_layers_only(install):
    install(Double(release="0.1.17").modules())
    assert choose(layer("mxfp4", fp4_activations=True)).executor is RocmExpertsFp4PerGroup
    for model in (GPT_OSS, {"fp8_activations": True}, {"fp4_activations": True, "swiglu_limit": 10}):
        assert "cannot be told" in refusal(layer("mxfp4", **model))


@pytest.mark.parametrize(
    ("case", "faulty", "words"),
    [
        (layer("fp8_block"), one_stage(flat=1), "cannot skip"),
        (layer("fp8_block"), Metadata(None, full_impl=print), "cannot skip"),
        (layer("bf16"), flydsl("flydsl_moe1_abf16_wbf16_bf16"), "cannot skip"),
        (layer("bf16"), ck("moe_ck2stages_gemm1_gelu"), "another activation"),
        (layer("mxfp4", fp4_activations=True), flydsl(output_aux=True), "cannot skip"),
        (layer("mxfp4", fp4_activations=True), ck_tile(ksplit=2), "split K"),
        (layer("mxfp4", fp4_activations=True, swiglu_limit=10), ck(), "drop swiglu_limit"),
        (layer("mxfp4", fp4_activations=True, swiglu_limit=10), flydsl("flydsl_moe1_afp4_kb2"), "drop swiglu_limit"),
        (layer("mxfp4", fp8_activations=True), ck(), "another layout"),
        (layer("mxfp4", fp8_activations=True), kernels("opus_a8w4_stage1_wrapper"), "unknown family"),
        (layer("mxfp4", fp8_activations=True, bias=True), flydsl("_gui", has_bias=True), "drop biases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_kernels_are_passed_over_where_there_are_others(install, case, faulty, words):
    install(tuned(faulty, tokens=4))
    assert choose(case).executor.name == "aiter"
    install(tuned(faulty))
    assert words in refusal(case)


@pytest.mark.parametrize(("release", "tokens"), [("0.1.17", 4), ("0.1.20", None), ("0.1.29", None)])
def test_one_ranks_faulty_kernels_are_refused_on_every_rank(install, release, tokens):
    install(tuned(one_stage(flat=1), release, tokens, experts=32))
    for rank in (0, 7):  # with 33 experts and with 32
        assert "cannot skip" in refusal(layer("fp8_block", expert_num=257, rank=rank))
    assert choose(layer("fp8_block", ranks=16)).executor.name == "aiter"


@pytest.mark.parametrize("picky", [one_stage(xbf16=True), assembly()])
def test_tuned_kernels_that_would_misread_fp8_rows_get_plain_ones(install, picky):
    install(tuned(picky, tokens=4))
    strategy = choose(layer("fp8_block"))
    assert (strategy.executor.name, strategy.wire) == ("aiter", None)


def test_an_error_in_choosing_kernels_is_the_reason(install):
    install(tuned("a broken row"))
    assert "finds no kernels for this layer (TypeError" in refusal(layer())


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
        (changed("get_2stage_cfgs", None), "does not load (TypeError"),
    ],
    ids=["PyPI", "old", "signature", "broken"],
)
def test_an_incompatible_library_is_refused(install, monkeypatch, modules, words):
    monkeypatch.delitem(sys.modules, "aiter.fused_moe")
    install(modules)
    assert words in refusal(layer())


@pytest.mark.parametrize(
    ("version", "is_named"),
    [("0.1.20.post1", False), ("0.1.29", False), ("0.1.30", True), ("0.1.17.dev79", True), ("0.1.dev1+gabc", True)],
)
def test_an_untested_version_is_named_once(install, monkeypatch, version, is_named):
    warnings = []
    monkeypatch.setattr(library._log, "warning", warnings.append)
    install(Double(version=version).modules())
    assert choose(layer()).executor is choose(layer()).executor is RocmExpertsBf16
    assert [f"AITER {version} is outside" in warning for warning in warnings] == [True] * is_named


def test_scratch_covers_aiters_buffers_and_stops_growing_where_calls_are_split():
    small, large, larger = (RocmExpertsBf16.scratch_bytes(layer(max_tokens_per_rank=n)) for n in (128, 4096, 65536))
    assert small > 1024 * 2 * (7168 + 9 * 2048)  # its result, and the activations of every slot
    assert small < large == larger
