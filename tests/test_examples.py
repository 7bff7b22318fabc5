"""The programs in examples/ do what the manual says."""

import os
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory, MoeConfig, Rows, build_executor
from tests import commands
from tests.ranks import run_ranks
from tests.reference import random_batch, random_weights, reference, row_error

EXAMPLES = Path(__file__).parents[1] / "examples"
SHAPE = {"hidden_size": 64, "intermediate_size": 32, "expert_num": 4, "moe_k": 2}


def engine_beside_the_reference():
    engine, cpu, rank = runpy.run_path(str(EXAMPLES / "engine.py")), torch.device("cpu"), dist.get_rank()
    config = MoeConfig(hidden_size=256, intermediate_size=128, expert_num=16, moe_k=4)
    torch.manual_seed(rank)
    batches = [torch.randn(count, 256).bfloat16() for count in ([9], [3, 0, 5])[rank]]

    outputs = engine["serve"](batches, cpu)

    def exact(weights, *batch):
        return reference(config, weights, *batch).bfloat16()

    whole = engine["load_model"](lambda weights: partial(exact, weights), list(range(16)), cpu)
    with torch.inference_mode():
        return row_error(torch.cat(outputs), whole(torch.cat(batches)).double())


def test_the_engine_on_two_ranks_matches_one_that_holds_every_expert():
    assert max(run_ranks(2, engine_beside_the_reference)) < 0.025


def test_the_engine_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*torchrun, "--nproc-per-node", "2", EXAMPLES / "engine.py"]
    out = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "rank 0 ran batches of [40, 1] tokens" in out
    assert "rank 1 ran batches of [41, 1, 1, 1] tokens" in out


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Puts the executor's package on a process's path, with the entry point that its pyproject.toml declares."""
    folder = shutil.copytree(EXAMPLES / "executor", tmp_path_factory.mktemp("example") / "executor")
    subprocess.run([sys.executable, "-c", "from setuptools import setup; setup()", "egg_info"], cwd=folder, check=True)
    return partial(add_to_path, str(folder))


def add_to_path(folder):
    sys.path.append(folder)


def test_the_executor_passes_check(install):
    words = ["--executor", "loop", "--ep_size", 2, "--device", "cpu", "--format", "bf16", "fp32"]
    result = commands.run("check", *words, *(f"--{name}={size}" for name, size in SHAPE.items()), prepare=install)
    assert result.status == 0, result.out + result.err
    assert "bf16 on TorchDistributedRouter + LoopExperts" in result.out


def refusals(install):
    install()
    for fields, weights, reason in [
        ({}, {"bias": True}, "biases"),
        ({"activation": "gelu"}, {}, "not gelu"),
        ({"swiglu_limit": 5}, {}, "swiglu_limit"),
        ({}, {"format": "mxfp4"}, "mxfp4"),
    ]:
        config = MoeConfig(**SHAPE, executor="loop", **fields)
        with FusedMoeFactory(config) as factory, pytest.raises(ValueError, match=reason):
            factory.create(random_weights(config, **weights))
    with FusedMoeFactory(MoeConfig(**SHAPE)) as factory:
        assert "only when asked for" in factory.create(random_weights(factory.config)).strategy.explain()


def test_the_executor_declines_what_it_does_not_implement(install):
    run_ranks(1, refusals, install)


def bad_rows(install):
    install()
    config = MoeConfig(**SHAPE, executor="loop")
    weights = random_weights(config)
    executor = build_executor(config, weights)
    x, routing, ids = random_batch(config, 4)
    ids[1, 0], out = config.expert_num, torch.empty_like(x)
    for count, right, message in [(1, [0], ""), (4, [0, 2, 3], "past the last expert"), (5, [], "more rows")]:
        executor.run(Rows(x, routing, ids, count=torch.tensor([count], dtype=torch.int32)), out, 8)
        reported = executor.error_flags.take()
        assert message in reported if message else reported is None
        assert out[:count].isfinite().all(1).nonzero().flatten().tolist() == right
        assert row_error(out[right], reference(config, weights, x, routing, ids)[right]) < 0.02


def test_the_executor_heeds_the_count_and_reports_bad_rows(install):
    run_ranks(1, bad_rows, install)
