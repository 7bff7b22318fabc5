"""One quantised matrix, from the tensors that an exporter wrote to those that `ExpertWeights` takes."""

import torch
from torch import Tensor

from rtp_llm_mori.formats import Matrix
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES
from rtp_llm_mori.formats.int4_layouts import WHOLE_ROW
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.formats.nvfp4 import NV_BLOCK_SIZE
from rtp_llm_mori.hosts.transformers.quant_config import QuantConfig
from rtp_llm_mori.utils.intmath import cdiv

_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def to_matrix(
    values: Tensor,
    transposed: bool,
    quant_config: QuantConfig,
    scale: Tensor,
    zero: Tensor | None = None,
    global_scale: Tensor | None = None,
    global_divisor: Tensor | None = None,
    groups: Tensor | None = None,
) -> Matrix:
    """`transposed` says that the matrix would be [inputs, outputs] if it were not quantised."""
    if values.dtype == torch.int32 and values.dim() == scale.dim() == 2:
        return _int4(values, scale, zero, groups, quant_config)
    if groups is not None or (zero is not None and zero.float().any()):
        raise ValueError("only INT4 can have zero points or a g_idx")
    if global_divisor is not None:
        global_scale = global_divisor.float().reciprocal()
    if values.dtype in FP8_DTYPES and values.dim() == 2 and global_scale is None:
        return _fp8(values, scale, transposed)
    if values.dtype in _FP4_PAIRS and scale.dim() == 2:
        return _fp4(values.view(torch.uint8).flatten(1), scale, global_scale)
    raise ValueError("that is none of FP8 (E4M3), MXFP4, NVFP4 and INT4")


def _fp8(values: Tensor, scale: Tensor, transposed: bool) -> Matrix:
    if scale.dim() == 4:  # ModelOpt's blocks
        scale = scale.flatten(0, 1).flatten(1)
    if transposed:
        values, scale = values.t(), scale.t()
    rows, columns = values.shape
    blocks = (cdiv(rows, FP8_BLOCK_SIZE), cdiv(columns, FP8_BLOCK_SIZE))
    if scale.dtype in _E8M0:
        if scale.shape == (rows, columns / MX_BLOCK_SIZE):
            return Matrix(values, scale.view(torch.uint8))
        scale = scale.view(torch.float8_e8m0fnu)
    if scale.is_floating_point() and scale.shape in ((), (1,), (rows,), (rows, 1)):
        return Matrix(values, scale.float().reshape(-1, 1).expand(rows, 1))
    if scale.is_floating_point() and scale.shape in (blocks, (1, 1)):
        return Matrix(values, scale.float().expand(blocks))
    raise ValueError(f"FP8 must be scaled by tensor, row or {FP8_BLOCK_SIZE} x {FP8_BLOCK_SIZE} block")


def _fp4(values: Tensor, scale: Tensor, global_scale: Tensor | None) -> Matrix:
    if global_scale is None and scale.dtype in _E8M0:
        block, scale = MX_BLOCK_SIZE, scale.view(torch.uint8)
    elif global_scale is not None and scale.dtype in (torch.float8_e4m3fn, torch.uint8):
        block, scale, global_scale = NV_BLOCK_SIZE, scale.view(torch.float8_e4m3fn), global_scale.float().flatten()
    else:
        raise ValueError("MXFP4 needs E8M0 scales, and NVFP4 needs E4M3 scales and a global scale")
    # Some exporters transpose a stack and some do not. The axis that the scales shorten is the inputs'.
    for codes, scales in ((values, scale), (values.t(), scale.t())):
        if codes.shape == (len(scales), scales.shape[1] * block // 2):
            return Matrix(codes, scales, global_scale=global_scale)
    raise ValueError(f"it needs one scale for every {block} values")


def _int4(words: Tensor, scale: Tensor, zero: Tensor | None, groups: Tensor | None, config: QuantConfig) -> Matrix:
    if (layout := config.int4_layout) is None:
        raise ValueError("its quantization_config does not speak of INT4")
    columns, count = layout.columns(words), scale.shape[not layout.transposed]
    size = next((size for size in config.group_sizes if size != WHOLE_ROW and cdiv(columns, size) == count), WHOLE_ROW)
    if groups is not None and not groups.long().equal(torch.arange(columns) // (size if size > 0 else columns)):
        raise ValueError("its g_idx reorders the inputs; use a checkpoint made without desc_act, or with static groups")
    return layout.read(words, scale, zero, size)
