"""When MoRI is chosen, and what it says when it is not."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.routers.mori import (
    MoriEpInternodeRouter,
    MoriEpIntranodeRouter,
    heap,
    requirements,
    router,
    why_unusable,
)
from rtp_llm_mori.strategy.select import choose
from tests.mori import double
from tests.mori.layers import Layer, small_case, small_config
from tests.ranks import run_ranks


@pytest.fixture
def usable(monkeypatch):
    monkeypatch.setattr(router, "why_unusable", lambda: None)


@pytest.mark.parametrize(("nodes", "chosen"), [((6,), MoriEpIntranodeRouter), ((8, 8), MoriEpInternodeRouter)])
def test_the_topology_chooses_the_router(usable, nodes, chosen):
    assert choose(small_case(nodes)).router is chosen


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"arch": "sm_90"}, "needs an AMD GPU"),
        ({"arch": "gfx1250"}, "gfx942 or gfx950"),
        ({"expert_num": 64, "moe_k": 64}, "moe_k below 64"),
        ({"ranks_per_node": (1,), "expert_num": 16384}, "no room for 16384 experts"),
        ({"router": "mori_low_latency", "expert_num": 9, "moe_k": 9}, "only 8 slots"),
        ({"ranks_per_node": (16,)}, "at most 8 ranks on a node"),
        ({"ranks_per_node": (8, 4)}, "same power of two"),
        ({"ranks_per_node": (3, 3)}, "same power of two"),
        ({"ranks_per_node": (8,) * 4, "moe_k": 2}, r"at most moe_k \(2\) nodes"),
    ],
)
def test_what_mori_would_get_wrong_is_an_error_and_never_a_fallback(usable, case, reason):
    with pytest.raises(ValueError, match=reason):
        choose(small_case(**case))


def test_a_missing_mori_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mori", None)
    monkeypatch.delitem(sys.modules, "mori.ops", raising=False)
    assert "not installed" in why_unusable() and "pip install amd-mori" in why_unusable()


@pytest.mark.parametrize(
    ("python", "glibc", "has_wheel"),
    [((3, 10), "2.35", True), ((3, 12), "2.39", True), ((3, 11), "2.39", False), ((3, 12), "2.35", False)],
)
def test_a_python_or_glibc_without_a_wheel_is_named(python, glibc, has_wheel):
    with (
        mock.patch.object(requirements, "sys", mock.Mock(version_info=python)),
        mock.patch("platform.libc_ver", return_value=("glibc", glibc)),
    ):
        reason = requirements.why_it_did_not_load(ModuleNotFoundError(name="mori"))
    assert (f"This is Python 3.{python[1]} with glibc {glibc}" in reason) != has_wheel


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError("libpci.so.3: cannot open shared object file: No such file"), r"libpci\.so\.3.*apt install.*libpci3"),
        (ImportError("libgrpc++.so.1.51: cannot open shared object file"), r"libgrpc\+\+\.so\.1\.51, a system library"),
        (OSError("libamdhip64.so.7: cannot open shared object file"), "libamdhip64.so.7, which is part of ROCm"),
        (OSError("/lib/libc.so.6: version `GLIBC_2.38' not found (required by libmori_io.so)"), "needs GLIBC_2.38"),
        (RuntimeError("Installed rocm_sdk package is incomplete"), "rocm_sdk package is incomplete"),
    ],
)
def test_a_missing_system_library_is_named_with_its_fix(error, cause):
    with mock.patch("builtins.__import__", side_effect=error):
        reason = why_unusable()
    assert re.search(cause, reason)


def test_a_missing_compiler_or_header_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    for needed in (tmp_path / "bin/hipcc", tmp_path / "include/hip/hip_ext_ocp.h"):
        assert f"there is no {needed}" in requirements.why_it_did_not_compile()
        needed.parent.mkdir(parents=True)
        needed.touch()
    assert "clang newer than 19" in requirements.why_it_did_not_compile()


def the_bare_wheel():
    sys.path.insert(0, str(double.WHEEL))
    return why_unusable()


@double.needs_wheel
@pytest.mark.skipif(bool(torch.version.hip), reason="with ROCm the wheel may load")
def test_the_wheel_without_rocm_is_unusable():
    assert "does not load: it needs" in run_ranks(1, the_bare_wheel)[0]


def other_versions():
    double.install()
    import mori

    assert why_unusable() is None
    with mock.patch.object(mori, "__version__", "1.2.2"):
        assert "1.2.2 is too old" in why_unusable()
    with mock.patch.object(mori.ops.EpDispatchCombineOp, "combine", lambda self, input, routing: None):
        assert "changed mori.ops.EpDispatchCombineOp.combine" in why_unusable()
    with mock.patch.dict(os.environ, MORI_EP_COMM="cco"):
        assert "MORI_EP_COMM is cco" in why_unusable()
    mori.__version__ = "1.10.0.dev3"
    with mock.patch.object(heap._log, "warning") as warning, FusedMoeFactory(small_config()) as factory:
        assert Layer(factory).works() and Layer(factory, "fp16").works()
    warning.assert_called_once()
    assert "MoRI 1.10.0.dev3 is untested" in warning.call_args.args[0]


@double.needs_wheel
def test_an_incompatible_version_is_refused_and_an_untested_one_named_once():
    run_ranks(1, other_versions)


WITHOUT_A_GROUP = """
import atexit
from rtp_llm_mori import FusedMoeFactory
from tests.mori import double, layers

atexit.register(lambda: print("heap:", double.native.heap))
double.install()
print(layers.Layer(FusedMoeFactory(layers.small_config())).works())
"""


@double.needs_wheel
def test_one_rank_needs_no_process_group_and_exit_ends_the_heap_of_an_unclosed_factory():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", WITHOUT_A_GROUP], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "True\nheap: None\n"), ended.stderr
