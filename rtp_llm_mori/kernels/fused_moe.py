"""The launches of one call: sort, gate/up GEMM, down GEMM and weighted sum, with FP8 quantised before each GEMM."""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, Fp8
from rtp_llm_mori.formats.int4 import Int4
from rtp_llm_mori.kernels import quant_fp8, quant_pairs, reduce, sort, unsorted
from rtp_llm_mori.kernels.gemm.heuristics import Tile, has_handoff, has_shortcuts
from rtp_llm_mori.kernels.gemm.kernel import Gemm, GemmParams
from rtp_llm_mori.kernels.gemm.repack import PackedMatrix, Sizes, decode_of, inner_dtype, result_dtype
from rtp_llm_mori.kernels.quant_fp8 import Blocks
from rtp_llm_mori.kernels.routes import Counter, Routes
from rtp_llm_mori.kernels.runtime.arch import Target
from rtp_llm_mori.kernels.runtime.launch_plan import Buffer, LaunchPlan
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.plan import bucket
from rtp_llm_mori.spec.rows import Rows

MAX_PLANS = 1024  # kept at a time; 16 ranks with a chunk of 4096 can make about 700


class FusedMoeKernels:
    def __init__(
        self, case: LayerSpec, target: Target, sizes: Sizes, gate_up: PackedMatrix, down: PackedMatrix, flags: Tensor
    ) -> None:
        self._case, self._target, self._flags, self._max_rows = case, target, flags, case.max_rows
        decode, int4 = decode_of(case.format, target.decode), case.format if isinstance(case.format, Int4) else None
        first = GemmParams(
            n=case.matrix_shapes["gate_up"].projections * sizes.inner,
            k=case.config.hidden_size,
            panel=sizes.panel,
            activation=case.activation.kind,
            gated=case.activation.gated,
            limit=None if case.activation.limit == math.inf else case.activation.limit,
            alpha=case.activation.alpha,
            gate_cap=case.activation.soft_caps[0],
            up_cap=case.activation.soft_caps[1],
            format=case.format.name,
            decode=decode and decode.value,
            group_size=int4.group_size if int4 else 0,
            has_zeros=bool(int4 and int4.has_zeros),
            fnuz=case.fp8_dtype == torch.float8_e4m3fnuz,
            scale_per_token=case.activation_quantization is Quantization.FP8_TOKEN,
        )
        second = replace(
            first, n=sizes.outputs, k=sizes.inner, activation=None, gated=False, limit=None, scale_per_token=False
        )
        self.gate_up, self.down = Gemm(case, target, first, gate_up), Gemm(case, target, second, down)
        self._bins = max(target.warp_size, triton.next_power_of_2(len(case.placement.local)))
        self._counter = Counter()
        self._plans: dict[tuple[Any, ...], LaunchPlan] = {}

    def __call__(self, rows: Rows, out: Tensor, pairs: int, gate_up: Tile, down: Tile) -> None:
        """`pairs` estimates the live local pairs. It steers speed and nothing else."""
        x, weights, ids, scale, count = rows
        tensors, size = (quant_fp8.aligned(x), weights, ids, scale, count, out), x.shape[0]
        capacity = max(size, min(bucket(size), self._max_rows))
        kinds = (weights.dtype, ids.dtype, scale is None, count is None, out.dtype, out.data_ptr() % 16 == 0)
        if (plan := self._plans.get(key := (capacity, pairs, gate_up, down, kinds))) is None:
            if len(self._plans) == MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = LaunchPlan(capacity, tensors)
            self._write(plan, pairs, gate_up, down)
            self._plans[key] = plan
        plan(tensors)

    def count_into(self, load: Tensor, real_rows: Tensor) -> None:
        self._counter = Counter(load, real_rows, len(load))
        self._plans.clear()

    def _write(self, plan: LaunchPlan, pairs: int, gate_up: Tile, down: Tile) -> None:
        case, target, fp8 = self._case, self._target, isinstance(self._case.format, Fp8)
        x, _, _, scale, _, out = plan.arguments
        routes = self._routes(plan, pairs, gate_up, down)
        handoff = bool(routes.buffer) and has_handoff(target, case.format, routes.pairs, gate_up, down)
        inner = plan.scratch(routes.slots, self.gate_up.params.width, inner_dtype(case))
        results = plan.scratch(routes.slots, self.down.params.width, result_dtype(case))
        if fp8:
            x, scale = self._sort_and_quantize(plan, routes, gate_up, results)
        elif routes.buffer:
            sort.add(plan, target, routes)
        self.gate_up.add(plan, gate_up, routes, x, scale, inner, not (fp8 and gate_up.descriptors), handoff)
        if fp8:
            inner, scale = quant_pairs.add_inner(plan, target, routes, inner, case.fp8_dtype, gate_up, handoff)
        self.down.add(plan, down, routes, inner, scale, results, False, handoff, out)
        reduce.add(plan, target, routes, results, out)

    def _routes(self, plan: LaunchPlan, pairs: int, *tiles: Tile) -> Routes:
        case, (_, weights, ids, _, count, out) = self._case, plan.arguments
        (rows, top_k), fp8 = ids.shape, isinstance(case.format, Fp8)
        slots = rows * top_k
        routes = Routes(
            ids, weights, count, case.placement, self._flags, self._bins, max(1, min(pairs, slots)), self._counter
        )
        # FP8 has to quantise first anyway, and sorts in the same launch.
        if (
            unsorted.suits(rows, case.config)
            and not fp8
            and all(tile.block_m <= 16 and not tile.persistent for tile in tiles)
        ):
            return routes
        routes = routes._replace(buffer=plan.scratch(1, sort.buffer_words(slots, self._bins), torch.int32))
        if has_shortcuts(case, *tiles) and out.shape[1] == self.down.params.width:
            return routes._replace(shortcuts=plan.scratch(slots, 2, torch.int32))
        return routes

    def _sort_and_quantize(
        self, plan: LaunchPlan, routes: Routes, tile: Tile, results: Buffer
    ) -> tuple[Buffer, Buffer]:
        """The codes and scales that the gate/up GEMM reads."""
        target, dtype, (x, _, _, scale, _, _) = self._target, self._case.fp8_dtype, plan.arguments
        blocks = Blocks.of(x.shape[1], None if self.gate_up.params.scale_per_token else FP8_BLOCK_SIZE)
        if tile.descriptors:
            # Descriptors cannot gather, so each pair gets a copy of its row. It lies where its result will.
            pitch = results.pitch * results.dtype.itemsize
            codes = replace(results, dtype=dtype, shape=(routes.slots, blocks.width), pitch=pitch)
            sort.add(plan, target, routes)
            return codes, quant_pairs.add_to_pairs(plan, target, routes, x, scale, codes, blocks)
        if scale is not None:
            sort.add(plan, target, routes)
            return x, scale
        rows = x.shape[0]
        codes, scale = plan.scratch(rows, blocks.width, dtype), plan.scratch(rows, blocks.per_row, torch.float32)
        sort.add(plan, target, routes, sort.Quantize(x, codes, scale, blocks))
        return codes, scale
