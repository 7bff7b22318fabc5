"""MoRI's released Python layer, over a double of its native module that runs on CPU ranks.

Call `install()` first on each rank. The ranks must be real processes: they write into each other's memory.
Where the real thing would corrupt memory or deadlock without a word, the double raises `Violation`.
"""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import factory
from rtp_llm_mori.spec import layer_spec
from tests.mori.double import kernels, native
from tests.mori.double.heap import Violation, memory
from tests.mori.double.machine import machine

__all__ = ["WHEEL", "Violation", "install", "machine", "needs_wheel", "pretend_nodes"]

WHEEL = Path(os.environ.get("MORI_WHEEL_DIR") or Path(sys.prefix, "mori"))
_ABSENT = f"the amd-mori wheel is not unpacked in {WHEEL}; run `make .venv/mori`"

# In CI the tests run anyway, and so fail.
needs_wheel = pytest.mark.skipif(not WHEEL.is_dir() and not os.environ.get("CI"), reason=_ABSENT)


def install(arch="gfx942", ranks_per_node=None, num_sms=304, undersized=1):
    """Make this process's CPU pass for an AMD card with MoRI. Returns that device.

    `ranks_per_node` spreads the world over pretended hosts. `undersized=8` plants a fault: receive
    buffers are an eighth of their size, and rows that do not fit are lost without a sign.
    """
    if not WHEEL.is_dir():
        raise FileNotFoundError(_ABSENT)
    machine.arch, machine.num_sms, machine.undersized = arch, num_sms, undersized
    layer_spec.probe = factory.probe = lambda device: layer_spec.Hardware(device, arch, num_sms, f"{arch} double")
    if ranks_per_node:
        machine.ranks_per_node = ranks_per_node
        pretend_nodes(ranks_per_node)

    os.environ["MORI_GPU_ARCHS"] = arch
    sys.path.insert(0, str(WHEEL))
    sys.modules["mori.cpp"] = sys.modules["libmori_pybinds"] = native
    import mori
    import mori.jit.core
    import mori.jit.hip_driver
    import mori.tensor_utils

    # The native module aside, this is everything through which the Python layer reaches ROCm.
    mori.cpp = native
    mori.jit.core.compile_genco = "{}.hsaco".format
    mori.jit.hip_driver.HipModule = kernels.Module
    mori.jit.hip_driver.launch_multi = kernels.launch_multi
    mori.tensor_utils._torch_from_ptr = _tensor_at
    mori.shmem.api._current_hip_device = lambda: 0
    mori.ops.dispatch_combine._current_stream = lambda: 0
    mori.ops.dispatch_combine.torch = _TorchOnTheCpu()
    mori.ops.tuning_config.detect_gpu_model = partial({"gfx942": "mi300x", "gfx950": "mi355x"}.get, arch)
    return torch.device("cpu")


def pretend_nodes(ranks_per_node):
    factory.socket = SimpleNamespace(gethostname=lambda: f"node{dist.get_rank() // ranks_per_node}")


def _tensor_at(address, shape, dtype):
    return torch.from_numpy(memory(address, torch.Size(shape).numel() * dtype.itemsize)).view(dtype).view(shape)


class _TorchOnTheCpu:
    cuda = torch.cpu

    def zeros(self, *size, device, **options):
        return torch.zeros(*size, **options)

    def __getattr__(self, name):
        return getattr(torch, name)
