"""The launches of one call: sort, gate/up GEMM, down GEMM and weighted sum, with FP8 quantisers before the GEMMs."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rtp_llm_mori.formats import MXFP4, Quantization
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, Fp8
from rtp_llm_mori.kernels import quant_fp8, reduce, sort
from rtp_llm_mori.kernels.gemm.heuristics import Tile, has_handoff
from rtp_llm_mori.kernels.gemm.kernel import Gemm, GemmParams
from rtp_llm_mori.kernels.gemm.repack import PackedMatrix, Sizes
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.launch_plan import LaunchPlan
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.plan import bucket
from rtp_llm_mori.spec.rows import Rows

MAX_PLANS = 1024  # kept at a time; 16 ranks with a chunk of 4096 can make about 700


class FusedMoeKernels:
    def __init__(
        self, case: LayerSpec, target: Target, sizes: Sizes, gate_up: PackedMatrix, down: PackedMatrix, flags: Tensor
    ) -> None:
        self._case, self._target, self._flags, self._max_rows = case, target, flags, case.max_rows
        first = GemmParams(
            n=case.matrix_shapes["gate_up"].projections * sizes.inner,
            k=case.config.hidden_size,
            panel=sizes.panel,
            activation=case.activation.kind,
            gated=case.activation.gated,
            limit=None if case.activation.limit == math.inf else case.activation.limit,
            alpha=case.activation.alpha,
            decode=target.decode.value if case.format == MXFP4 else None,
            fnuz=case.fp8_dtype == torch.float8_e4m3fnuz,
            scale_per_token=case.activation_quantization is Quantization.FP8_TOKEN,
        )
        second = replace(
            first, n=sizes.outputs, k=sizes.inner, activation=None, gated=False, limit=None, scale_per_token=False
        )
        self.gate_up, self.down = Gemm(case, target, first, gate_up), Gemm(case, target, second, down)
        self._plans: dict[tuple[Any, ...], LaunchPlan] = {}

    def __call__(self, rows: Rows, out: Tensor, pairs: int, gate_up: Tile, down: Tile) -> None:
        """`pairs` estimates the live local pairs. It steers speed and nothing else."""
        x, weights, ids, scale, count = rows
        tensors, size = (quant_fp8.aligned(x), weights, ids, scale, count, out), x.shape[0]
        capacity = max(size, min(bucket(size), self._max_rows))
        kinds = (weights.dtype, ids.dtype, scale is None, count is None, out.data_ptr() % 16 == 0)
        if (plan := self._plans.get(key := (capacity, pairs, gate_up, down, kinds))) is None:
            if len(self._plans) == MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = LaunchPlan(capacity, tensors)
            self._write(plan, pairs, gate_up, down)
            self._plans[key] = plan
        plan(tensors)

    def _write(self, plan: LaunchPlan, pairs: int, gate_up: Tile, down: Tile) -> None:
        case, target = self._case, self._target
        x, weights, ids, scale, count, out = plan.arguments
        routes = sort.add(plan, target, case.placement, ids, count, pairs, self._flags)
        handoff = has_handoff(target, case.format, routes.pairs, gate_up, down)
        inner = plan.scratch(routes.slots, self.gate_up.params.width, case.dtype)
        results = plan.scratch(routes.slots, self.down.params.width, case.dtype)
        fp8, gathered = isinstance(case.format, Fp8), True
        block = None if self.gate_up.params.scale_per_token else FP8_BLOCK_SIZE
        if fp8 and gate_up.descriptors:
            # Descriptors cannot gather, so each pair gets a copy of its row. It lies where its result will.
            codes = replace(results, dtype=case.fp8_dtype, shape=(routes.slots, x.shape[1]), pitch=2 * results.pitch)
            x, scale, gathered = codes, quant_fp8.add_to_pairs(plan, target, routes, x, scale, codes, block), False
        elif fp8 and scale is None:
            x, scale = quant_fp8.add_rows(plan, target, routes, x, block, case.fp8_dtype)
        self.gate_up.add(plan, gate_up, routes, x, scale, inner, gathered, handoff)
        if fp8:
            inner, scale = quant_fp8.add_inner(plan, target, routes, inner, case.fp8_dtype, gate_up, handoff)
        self.down.add(plan, down, routes, inner, scale, results, False, handoff)
        reduce.add(plan, target, routes, results, weights, out)
