"""How a rank starts on MoRI: over the double, or on a real card."""

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori.routers.mori import why_unusable
from tests.mori import double
from tests.ranks import interpreting, own_gpu, poison_fresh_memory

_NO_MORI = why_unusable() if torch.version.hip else "MoRI needs AMD GPUs and a ROCm build of torch"
needs_real_mori = pytest.mark.skipif(bool(_NO_MORI), reason=str(_NO_MORI))


def on_the_double(**machine):
    poison_fresh_memory()
    return double.install(**machine)


def on_the_double_with_triton():
    interpreting()
    return double.install()


def on_two_double_nodes():
    return on_the_double(arch="gfx950", num_sms=256, ranks_per_node=dist.get_world_size() // 2)


def on_two_halves_of_a_node():
    """MoRI's own tests run InterNodeV1 on one host in this way."""
    double.pretend_nodes(dist.get_world_size() // 2)
    return own_gpu()
