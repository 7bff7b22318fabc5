"""Where the AITER executors are tested: on the double, and on an AMD card if there is one."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import factory
from rtp_llm_mori.spec import layer_spec
from tests.aiter.double import Double
from tests.mori import double as mori
from tests.ranks import interpreting, own_gpu

FORMATS = {"gfx942": ("bf16", "fp8_block", "fp8_channel"), "gfx950": ("bf16", "mxfp4", "fp8_block", "fp8_channel")}
FP4_TOLERANCE = 0.45  # three roundings to FP4 lie between a token and its result


def pretend_card(arch):
    return layer_spec.Hardware(torch.device("cpu"), arch, 256, f"pretended {arch}")


def on_double(arch="gfx950", double=None):
    """Makes this rank's CPU pass for an AMD card with AITER."""
    (double or Double(arch)).install()
    factory.probe = lambda device: pretend_card(arch)
    return interpreting()


def on_double_with_a_gpu():
    """Our own kernels are compiled and run on any card, and only AITER is played by the CPU."""
    Double(release="0.1.29").install()
    factory.probe = lambda device: replace(pretend_card("gfx950"), device=device)
    return own_gpu()


def on_both_doubles(arch="gfx950", nodes=1):
    """With MoRI's as well, into whose buffer the newest AITER writes."""
    on_double(arch, Double(arch, "0.1.20" if nodes > 1 else "0.1.29"))
    return mori.install(arch, ranks_per_node=dist.get_world_size() // nodes)


def on_two_double_nodes():
    return on_both_doubles("gfx942", nodes=2)


def needs_real(arch):
    has_card = (
        torch.version.hip and torch.cuda.is_available() and layer_spec.probe(torch.device("cuda", 0)).arch == arch
    )
    return pytest.mark.skipif(not (has_card and find_spec("aiter")), reason=f"needs AITER on a {arch} card")
