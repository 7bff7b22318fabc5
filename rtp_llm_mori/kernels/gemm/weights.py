"""Packing and loading weights in each format. One that needs decoding has a file of its own, named in both."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from rtp_llm_mori.formats import FP8_CHANNEL, MXFP4, NVFP4
from rtp_llm_mori.formats.fp8 import FP8_DTYPES, to_encoding
from rtp_llm_mori.formats.int4 import Int4
from rtp_llm_mori.kernels.gemm import int4, mxfp4, nvfp4, panels
from rtp_llm_mori.kernels.gemm.repack import (
    Arrange,
    PackedMatrix,
    Sizes,
    arrange_rows,
    by_expert,
    decode_of,
    pad,
    to_panels,
)
from rtp_llm_mori.kernels.runtime.arch import Decode, target_of
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.utils.intmath import round_up
from rtp_llm_mori.weights import ExpertWeights


def pack(case: LayerSpec, weights: ExpertWeights, name: str, decode: Decode, sizes: Sizes) -> PackedMatrix:
    """Repack the matrix "gate_up" or "down", as checkpoints store it."""
    format, matrix, bias = case.format, weights.matrix(name), getattr(weights, f"{name}_bias")
    values, scale, decode = matrix.values, matrix.scale, decode_of(format, decode) or decode
    projections = case.matrix_shapes[name].projections
    rows = projections * sizes.inner if name == "gate_up" else sizes.outputs
    arrange = partial(arrange_rows, gated=projections == 2, rows=rows)
    bias = None if bias is None else arrange(bias.float()).clone()
    if scale is None:
        return PackedMatrix(_pack_plain(case, values, arrange, sizes.panel), None, None, bias)
    if format == MXFP4:
        packed, scale, row_scale = mxfp4.pack(values, scale, arrange, decode, sizes.panel)
        if row_scale is None and case.config.rebalance_steps:  # an expert that moves here may need one
            row_scale = values.new_ones(len(values), rows, dtype=torch.float32)
        return PackedMatrix(packed, scale, row_scale, bias)
    if format == NVFP4:
        return PackedMatrix(*nvfp4.pack(matrix, arrange, decode, sizes.panel), bias)
    if isinstance(format, Int4):
        fnuz = case.fp8_dtype == torch.float8_e4m3fnuz
        return PackedMatrix(*int4.pack(matrix, arrange, decode, sizes.panel, format.group_size, case.dtype, fnuz), bias)
    values, scale = to_encoding(values, scale, case.fp8_dtype)
    packed = _pack_plain(case, values, arrange, sizes.panel)
    if format == FP8_CHANNEL:
        return PackedMatrix(packed, None, arrange(scale[..., 0]).clone(), bias)
    # Every 256 repacked rows have two scales: for gate and up, or for the first and second 128.
    if projections == 2:
        return PackedMatrix(packed, torch.stack(scale.chunk(2, 1), -1), None, bias)
    scale = pad(scale, 1, round_up(scale.shape[1], 2))
    return PackedMatrix(packed, torch.stack([scale[:, ::2], scale[:, 1::2]], -1), None, bias)


def _pack_plain(case: LayerSpec, values: Tensor, arrange: Arrange, panel: int) -> Tensor:
    bits = values.view(torch.uint8) if values.dtype in FP8_DTYPES else values
    order = panels.by_cache_line if target_of(case.hardware.arch).cdna else Tensor.contiguous
    return by_expert(lambda expert: order(to_panels(arrange(expert), panel)), bits).view(values.dtype)


@triton.jit
def load_weights(
    w: tl.tensor, w_scale: tl.tensor, expert: tl.tensor, output: tl.tensor, step: tl.tensor,
    PARAMS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """[block_n, block_k] weights, and any MXFP4 scales that are not yet in them."""
    PANELS: tl.constexpr = TILE.block_k // PARAMS.panel
    row, left = (expert * PARAMS.panels + step * PANELS) * PARAMS.n + output, PARAMS.panels - step * PANELS
    if PARAMS.decode is not None:
        if PARAMS.format == "mxfp4":
            weights, scales = mxfp4.load(w, w_scale, row.to(tl.int64), left, PARAMS, TILE)
        elif PARAMS.format == "nvfp4":
            weights, scales = nvfp4.load(w, w_scale, row.to(tl.int64), left, PARAMS, TILE), 1.0
        else:
            weights, scales = int4.load(w, w_scale, row.to(tl.int64), left, PARAMS, TILE), 1.0
        if PARAMS.decode == "bf16" and not PARAMS.wgmma:
            weights = mxfp4.by_fours(weights.reshape(TILE.block_n, 2, TILE.block_k // 2))
        return weights, scales
    elif TILE.descriptors:
        return w.load([row, 0]), 1.0
    else:
        return panels.load_plain(w, row.to(tl.int64), left, PARAMS, TILE), 1.0
