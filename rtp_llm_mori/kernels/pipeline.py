"""The launches of one call: sort, gate/up GEMM, down GEMM and weighted sum, with FP8 quantisers before the GEMMs."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rtp_llm_mori.case import Case
from rtp_llm_mori.formats import FP8_BLOCK, Format
from rtp_llm_mori.kernels import quantize, reduce, sort
from rtp_llm_mori.kernels.gemm import Gemm, Job
from rtp_llm_mori.kernels.layout import Matrix, Sizes
from rtp_llm_mori.kernels.script import Script
from rtp_llm_mori.kernels.target import Target
from rtp_llm_mori.kernels.tiles import Tile, has_handoff
from rtp_llm_mori.plan import bucket
from rtp_llm_mori.rows import Rows

MOST_SCRIPTS = 1024  # kept at a time; 16 ranks with a chunk of 4096 can make about 700


class Pipeline:
    def __init__(self, case: Case, target: Target, sizes: Sizes, gate_up: Matrix, down: Matrix, flags: Tensor) -> None:
        self._case, self._target, self._flags, self._max_rows = case, target, flags, case.max_rows
        first = Job(
            n=2 * sizes.inner,
            k=case.config.hidden_size,
            panel=sizes.panel,
            activation=case.activation.kind,
            limit=None if case.activation.limit == math.inf else case.activation.limit,
            alpha=case.activation.alpha,
            decode=target.decode.value if case.format is Format.MXFP4 else None,
            fnuz=case.fp8_dtype == torch.float8_e4m3fnuz,
            scale_per_token=case.format is Format.FP8_CHANNEL,
        )
        second = replace(first, n=sizes.outputs, k=sizes.inner, activation=None, limit=None, scale_per_token=False)
        self.gate_up, self.down = Gemm(case, target, first, gate_up), Gemm(case, target, second, down)
        self._scripts: dict[tuple[Any, ...], Script] = {}

    def __call__(self, rows: Rows, out: Tensor, pairs: int, gate_up: Tile, down: Tile) -> None:
        """`pairs` estimates the live local pairs. It steers speed and nothing else."""
        x, weights, ids, scale, count = rows
        tensors, size = (quantize.aligned(x), weights, ids, scale, count, out), x.shape[0]
        capacity = max(size, min(bucket(size), self._max_rows))
        kinds = (weights.dtype, ids.dtype, scale is None, count is None, out.data_ptr() % 16 == 0)
        if (script := self._scripts.get(key := (capacity, pairs, gate_up, down, kinds))) is None:
            if len(self._scripts) == MOST_SCRIPTS:
                del self._scripts[next(iter(self._scripts))]
            script = Script(capacity, tensors)
            self._write(script, pairs, gate_up, down)
            self._scripts[key] = script
        script(tensors)

    def _write(self, script: Script, pairs: int, gate_up: Tile, down: Tile) -> None:
        case, target = self._case, self._target
        x, weights, ids, scale, count, out = script.arguments
        routes = sort.add(script, target, case.placement, ids, count, pairs, self._flags)
        handoff = has_handoff(target, case.format, routes.pairs, gate_up, down)
        inner = script.scratch(routes.slots, self.gate_up.job.width, case.dtype)
        results = script.scratch(routes.slots, self.down.job.width, case.dtype)
        fp8, gathered = case.format in (Format.FP8_BLOCK, Format.FP8_CHANNEL), True
        block = None if self.gate_up.job.scale_per_token else FP8_BLOCK
        if fp8 and gate_up.descriptors:
            # Descriptors cannot gather, so each pair gets a copy of its row. It lies where its result will.
            codes = replace(results, dtype=case.fp8_dtype, shape=(routes.slots, x.shape[1]), pitch=2 * results.pitch)
            x, scale, gathered = codes, quantize.add_to_pairs(script, target, routes, x, scale, codes, block), False
        elif fp8 and scale is None:
            x, scale = quantize.add_rows(script, target, routes, x, block, case.fp8_dtype)
        self.gate_up.add(script, gate_up, routes, x, scale, inner, gathered, handoff)
        if fp8:
            inner, scale = quantize.add_inner(script, target, routes, inner, case.fp8_dtype, gate_up, handoff)
        self.down.add(script, down, routes, inner, scale, results, False, handoff)
        reduce.add(script, target, routes, results, weights, out)
