"""A Triton executor with random weights, on a GPU, in the interpreter, or only to be compiled."""

from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.executors import triton as triton_executor
from rtp_llm_mori.formats import FORMATS_BY_NAME
from rtp_llm_mori.kernels.runtime.arch import target_of
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import Hardware, LayerSpec, probe
from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.rows import Rows
from tests.ranks import interpreting, run_ranks
from tests.reference import reference, row_error, tolerance

FORMATS = ("bf16", "fp16", "mxfp4", "fp8_block", "fp8_channel")
CPU = torch.device("cpu")

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


def _interpreted(check, args):
    check(interpreting(), *args)


def in_interpreter(check, *args):
    """In a process of its own, since Triton decides on import whether it interprets."""
    run_ranks(1, _interpreted, check, args)


def on_gpu(check, *args):
    check(torch.device("cuda", 0), *args)


anywhere = pytest.mark.parametrize(
    "run", [pytest.param(in_interpreter, marks=needs_triton), pytest.param(on_gpu, marks=pytest.mark.gpu)]
)


class Layer:
    """The last rank's experts. `arch` is the card that a CPU passes for, and `decode` replaces the card's own."""

    def __init__(self, device, format, *, arch="cpu", decode=None, ep_size=1, bias=False, edit=None, **fields):
        shape = {"hidden_size": 128, "intermediate_size": 128, "expert_num": 5, "moe_k": 3}
        self.config = config = MoeConfig(**shape | fields)
        self.random = RandomLayer(config, FORMATS_BY_NAME[format], device, bias)
        placement = Placement(config.expert_num, ep_size, ep_size - 1)
        self.local, self.limit = placement.local, tolerance(format)
        self.weights = self.random.weights(self.local)
        self.weights = edit(self.weights) if edit else self.weights
        hardware = Hardware(device, arch, 1, arch) if device == CPU else probe(device)
        self.case = LayerSpec(
            config, hardware, placement, FORMATS_BY_NAME[format], self.random.dtype, self.weights.has_bias
        )
        self.error_flags = ErrorFlags(device, config.expert_num)
        target = target_of(hardware.arch)
        with mock.patch.object(triton_executor, "target_of", lambda _: replace(target, decode=decode or target.decode)):
            self.executor = triton_executor.TritonExperts(self.case, self.weights, self.error_flags)

    def __call__(self, x, weights, ids, scale=None, count=None, pairs=None):
        out = torch.full(x.shape, torch.nan, dtype=self.case.dtype, device=x.device)
        count = None if count is None else torch.tensor([count], dtype=torch.int32, device=x.device)
        pairs = pairs or -(-ids.numel() // self.case.placement.ep_size)
        self.executor.run(Rows(x, weights, ids, scale, count), out, pairs)
        return out

    def sorting(self, tensors):
        """A launch plan for ids, their count and any other tensors that starts with the sort, and its routes."""
        from rtp_llm_mori.kernels import sort
        from rtp_llm_mori.kernels.routes import Counter, Routes
        from rtp_llm_mori.kernels.runtime.launch_plan import LaunchPlan

        plan, target = LaunchPlan(len(tensors[0]), tensors), target_of(self.case.hardware.arch)
        (ids, count), bins = plan.arguments[:2], target.warp_size
        buffer = plan.scratch(1, sort.buffer_words(tensors[0].numel(), bins), torch.int32)
        routes = Routes(
            ids, None, count, self.case.placement, self.error_flags.flags, bins, len(tensors[0]), Counter(), buffer
        )
        sort.add(plan, target, routes)
        return plan, routes

    def error(self, out, x, weights, ids):
        return row_error(out, reference(self.config, self.weights, x, weights, ids, self.local.start))

    def check(self, tokens, **options):
        batch = self.random.batch(tokens)
        error = self.error(self(*batch, **options), *batch)
        assert error < self.limit, f"{self.case.format} with {tokens} tokens and {options} is off by {error}"
