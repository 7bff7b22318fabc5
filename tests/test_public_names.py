"""What hosts and plugins rely on: a rank alone, an executor alone, graph keys, and errors that name their cause."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import ALONE, FusedMoeFactory, MoeConfig, Rows, build_executor
from rtp_llm_mori.executors.plain import TorchExperts
from rtp_llm_mori.formats import FP32
from rtp_llm_mori.strategy.plugins import plugins
from rtp_llm_mori.strategy.select import choose, runnable_cases
from tests.ranks import run_ranks
from tests.reference import random_batch, random_weights, reference, row_error, shard

SHAPE = {"hidden_size": 64, "intermediate_size": 32, "expert_num": 5, "moe_k": 2}
CONFIG = MoeConfig(**SHAPE)
WEIGHTS = random_weights(CONFIG, "fp32")
BATCH = random_batch(CONFIG, 7, torch.float32)


def is_right(out):
    return row_error(out, reference(CONFIG, WEIGHTS, *BATCH)) < 1e-5


def only_the_last_rank_builds():
    if dist.get_rank() == 1:
        with FusedMoeFactory(CONFIG.replace(timeout_s=5), ALONE) as factory:
            assert (factory.coordinator.rank, factory.coordinator.size) == (0, 1)
            assert is_right(factory.create(WEIGHTS)(*BATCH))


def test_a_rank_can_work_alone_inside_a_job():
    run_ranks(2, only_the_last_rank_builds)


def test_executors_without_a_router_add_up_to_the_layer():
    outs = torch.empty(2, *BATCH[0].shape)
    for rank, experts in enumerate([range(3), range(3, 5)]):
        build_executor(CONFIG, shard(WEIGHTS, experts, "cpu"), ep_size=2, rank=rank).run(Rows(*BATCH), outs[rank], 7)
    assert is_right(outs.sum(0))
    with pytest.raises(ValueError, match="rank is 2"):
        build_executor(CONFIG, WEIGHTS, ep_size=2, rank=2)


def test_idling_needs_an_open_step():
    with pytest.raises(RuntimeError, match="no step is open"):
        FusedMoeFactory(CONFIG).idle()


def test_compiled_layers_of_two_factories_keep_their_own_weights():
    negated = random_weights(CONFIG, "fp32")
    negated.down.neg_()
    first, second = (FusedMoeFactory(CONFIG).create(weights) for weights in (WEIGHTS, negated))
    for moe in (first, second):
        assert torch.equal(torch.compile(moe, fullgraph=True, backend="eager")(*BATCH), moe(*BATCH))
    assert not torch.equal(first(*BATCH), second(*BATCH))


def test_a_graph_names_its_layer_alike_in_every_process():
    config = CONFIG.replace(hidden_size=24)  # a shape that nothing else in this process builds
    program = (
        "from rtp_llm_mori import ExpertWeights, FusedMoeFactory, MoeConfig; import torch; "
        f"print(FusedMoeFactory({config!r}).create(ExpertWeights(torch.ones(5, 64, 24), torch.ones(5, 24, 32)))._key)"
    )
    theirs = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert FusedMoeFactory(config).create(random_weights(config, "fp32"))._key == theirs.strip()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("executor", "kubernetes"),
        ("router", "nginx"),
        ("router", "torch_distributed"),
        ("tuning_file", "absent.json"),
        ("tuning_file", __file__),
    ],
)
def test_an_error_names_the_variable_only_if_the_value_came_from_it(monkeypatch, name, value):
    variable = f"RTP_LLM_MORI_{name.upper()}"
    monkeypatch.setenv(variable, f"{value}\r")
    with pytest.raises((ValueError, OSError), match=variable):
        FusedMoeFactory(MoeConfig.from_env(**SHAPE)).create(WEIGHTS)
    monkeypatch.setenv(variable, "other")
    with pytest.raises((ValueError, OSError), match=f"{name}( is|:)"):
        FusedMoeFactory(MoeConfig.from_env(**SHAPE, **{name: value})).create(WEIGHTS)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(target):
        (info := tmp_path / "broken_moe-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: broken-moe\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rtp_llm_mori.executors]\nshaky = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.cache_clear()

    yield install
    plugins.cache_clear()


class Capitalised(TorchExperts):
    name = "Shaky"


class WithoutAComma(Capitalised):
    formats = FP32


class WithoutItsLibrary(Capitalised):
    @classmethod
    def declines(cls, case):
        raise ImportError("no kernels")


def test_a_plugin_named_with_capitals_can_be_asked_for_and_is_checked(install):
    install(f"{__name__}:Capitalised")
    case = FusedMoeFactory(CONFIG.replace(executor="shaky")).create(WEIGHTS).case
    assert [choose(pair).executor for pair in runnable_cases(case)] == [Capitalised]


def test_a_plugin_whose_declines_raises_stops_only_who_asks_for_it(install):
    install(f"{__name__}:WithoutItsLibrary")
    moe = FusedMoeFactory(CONFIG).create(WEIGHTS)
    assert is_right(moe(*BATCH)) and "WithoutItsLibrary declines: It is broken" in moe.strategy.explain()
    with pytest.raises(ValueError, match="declines raised ImportError: no kernels"):
        FusedMoeFactory(CONFIG.replace(executor="shaky")).create(WEIGHTS)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent_module:Experts", "No module named"),
        ("json:loads", "not a subclass"),
        ("rtp_llm_mori:Executor", "run"),
        (f"{__name__}:WithoutAComma", "not a tuple"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_only_who_asks_for_it(install, caplog, target, cause):
    install(target)
    assert is_right(FusedMoeFactory(CONFIG).create(WEIGHTS)(*BATCH))
    assert caplog.text.count("plugin 'shaky'") == 1
    with pytest.raises(ValueError, match=f"plugin 'shaky'.*{cause}.*broken-moe"):
        FusedMoeFactory(CONFIG.replace(executor="shaky"))
