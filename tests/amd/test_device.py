"""The test device itself: each of its checks fires on a layer whose assembly, after the sort, was spoilt."""

import re

import numpy as np
import pytest
import torch

from tests.amd.device.kernel import FP8
from tests.amd.device.memory import Fault
from tests.amd.device.opcodes import Unknown
from tests.amd.running import start
from tests.kernels.layers import Layer, needs_triton
from tests.ranks import run_ranks

pytestmark = pytest.mark.amd_interpreted

# What is replaced, by what, and the complaint.
SPOILS = {
    "a store two bytes past its buffer": (
        r"(buffer_store_\w+ .*offen|global_store_\w+ .*(?:off|\]))\n",
        r"\1 offset:2\n",
        "out of bounds: bytes",
    ),
    "a read past LDS": (r"(ds_read_b\d+ \S+ \S+).*", r"\1 offset:1000000", "out of bounds: LDS"),
    "no wait for memory": (r"vmcnt\(\d+\)", "vmcnt(63)", "before its s_waitcnt"),
    "no wait for LDS": (r"lgkmcnt\([1-9]\d*\)", "lgkmcnt(15)", "before its s_waitcnt"),
    "no wait for scalars": (r"lgkmcnt\(0\)", "lgkmcnt(1)", "before its s_waitcnt"),
    "no barrier": (r"s_barrier", "s_nop 0", "races"),
    "an unknown opcode": (r"v_mfma_f32", "v_smfmac_f32", "v_smfmac_f32_.* is not in the table"),
    "an unknown modifier": (r"(v_mfma.*)", r"\1 blgp:1", "not in the table with blgp"),
}


def spoilt(arch, pattern, replacement, complaint):
    def edit(assembly):
        return assembly if "sort_pairs:" in assembly else re.sub(pattern, replacement, assembly)

    layer = Layer(start(arch, edit=edit), "bf16")
    with pytest.raises((Fault, Unknown), match=complaint):
        layer.check(20)


@needs_triton
@pytest.mark.parametrize("spoil", SPOILS)
def test_it_refuses(spoil):
    run_ranks(1, spoilt, "gfx942", *SPOILS[spoil])


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", torch.float8_e4m3fnuz), ("gfx950", torch.float8_e4m3fn)])
def test_its_fp8_is_torchs(arch, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(FP8[arch].values, codes.view(dtype).float())
    x = torch.arange(2**16).short().view(torch.bfloat16).float()
    x = x[x.abs() <= torch.finfo(dtype).max]
    np.testing.assert_array_equal(FP8[arch].encode(x.numpy(), saturate=False), x.to(dtype).view(torch.uint8))
