import logging
import sys

import pytest
import torch

from rtp_llm_mori import MoeConfig
from tests import ranks


def pytest_addoption(parser):
    parser.addoption("--share-gpu", action="store_true", help="put several NCCL ranks on one NVIDIA card")
    parser.addoption("--cases", type=int, default=5, help="random cases for each world of the property test")
    parser.addoption("--require-gpus", action="store_true", help="fail, not skip, where cards are missing")


def pytest_collection_finish():
    """More imports for ranks to share. Not with a GPU, which one of them might open, so that no fork could use it."""
    if not torch.cuda.device_count():
        more = ["triton.runtime.interpreter", "torch.distributed.tensor"]  # `assert_close` imports the second
        if "transformers" in sys.modules:
            more.append("rtp_llm_mori.hosts.transformers")
        ranks.CONTEXT.set_forkserver_preload([*ranks.PRELOADED, *more])


def pytest_runtest_setup(item):
    cards = torch.cuda.device_count()
    needed = max((marker.args[0] if marker.args else 1 for marker in item.iter_markers("gpu")), default=0)
    if needed > cards and not (cards and item.config.getoption("--share-gpu")):
        stop = pytest.fail if item.config.getoption("--require-gpus") else pytest.skip
        stop(f"needs {needed} GPUs, and there are {cards}")


@pytest.fixture(autouse=True)
def no_options_in_the_environment(monkeypatch):
    for option in MoeConfig.options():
        monkeypatch.delenv(option.env, raising=False)


@pytest.fixture(autouse=True)
def log_as_it_was(monkeypatch):
    """A command that runs in this process points the log at a stream that pytest then closes."""
    log = logging.getLogger("rtp_llm_mori")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    yield
    log.setLevel(logging.NOTSET)
