"""The launches of one call: sort, gate/up GEMM, down GEMM and weighted sum, with FP8 quantisers between them."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from rtp_llm_mori.case import Case
from rtp_llm_mori.formats import FP8_BLOCK, Format
from rtp_llm_mori.kernels.gemm import Gemm, Job
from rtp_llm_mori.kernels.layout import Matrix, Sizes
from rtp_llm_mori.kernels.quantize import Quantizer, aligned
from rtp_llm_mori.kernels.reduce import Reducer
from rtp_llm_mori.kernels.sort import Sorter, bins_for
from rtp_llm_mori.kernels.target import Target
from rtp_llm_mori.kernels.tiles import Tile
from rtp_llm_mori.rows import Rows


class Pipeline:
    def __init__(self, case: Case, target: Target, sizes: Sizes, gate_up: Matrix, down: Matrix, flags: Tensor) -> None:
        hidden, top_k = case.config.hidden_size, case.config.moe_k
        bins = bins_for(target, len(case.placement.local))
        self.fp8 = case.format in (Format.FP8_BLOCK, Format.FP8_CHANNEL)
        per_token = case.format is Format.FP8_CHANNEL
        first = Job(
            activation=case.activation.kind,
            clamped=case.activation.limit != math.inf,
            decode=target.decode.value if case.format is Format.MXFP4 else None,
            fnuz=case.fp8_dtype == torch.float8_e4m3fnuz,
            panel=sizes.panel,
            gathered=not self.fp8,
            scale_per_token=per_token,
            bins=bins,
            dies=target.dies,
            overlap=target.hopper,
        )
        second = replace(first, activation=None, clamped=False, gathered=False, scale_per_token=False)
        self.sort = Sorter(target, case.placement, top_k, flags)
        self.quantize_input = Quantizer(target, hidden, None if per_token else FP8_BLOCK, case.fp8_dtype, bins)
        self.gate_up = Gemm(case, target, first, gate_up, 2 * sizes.inner, sizes.inputs if self.fp8 else hidden)
        self.quantize_inner = Quantizer(target, sizes.inner, FP8_BLOCK, case.fp8_dtype, bins)
        self.down = Gemm(case, target, second, down, sizes.outputs, sizes.inner)
        self.sum = Reducer(target, hidden, top_k, bins)

    def __call__(self, rows: Rows, out: Tensor, pairs: int, gate_up: Tile, down: Tile) -> None:
        """`pairs` estimates the live local pairs. It sizes the grids and nothing else."""
        x, scale = aligned(rows.x), None
        count, top_k = rows.ids.shape
        slots = count * top_k
        pairs = max(1, min(pairs, slots))
        expected_rows = min(count, pairs)
        routes = self.sort(rows.ids, rows.count)
        if self.fp8:
            x, scale = self.quantize_input.to_pairs(x, rows, routes, expected_rows)
        x = self.gate_up(gate_up, x, scale, routes, slots, pairs)
        if self.fp8:
            x, scale = self.quantize_inner(x, routes, pairs)
        x = self.down(down, x, scale, routes, slots, pairs)
        self.sum(x, rows, routes, out, expected_rows)
