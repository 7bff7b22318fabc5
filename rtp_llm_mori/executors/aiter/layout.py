"""Weights as AITER reads them."""

import torch
from torch import Tensor

from rtp_llm_mori.executors.aiter.library import load
from rtp_llm_mori.formats import FP8_CHANNEL, MXFP4
from rtp_llm_mori.formats.fp8 import FP8_DTYPES, to_encoding
from rtp_llm_mori.spec.layer_spec import LayerSpec

_E8M0_ONE = 127


def repack(
    case: LayerSpec, values: Tensor, scale: Tensor | None, inner: int, gated: bool
) -> tuple[Tensor, Tensor | None]:
    """One matrix of each expert, with the intermediate size padded to `inner`, shuffled. Shares no memory."""
    aiter, size = load(), case.config.intermediate_size
    if scale is not None and values.dtype in FP8_DTYPES:
        values, scale = to_encoding(values, scale, case.fp8_dtype)
    if inner != size:
        values = _padded(values.view(torch.uint8), size, inner, gated, 0).view(values.dtype)
        if scale is not None and case.format == MXFP4:
            scale = _padded(scale, size, inner, gated, _E8M0_ONE)
        elif scale is not None and case.format == FP8_CHANNEL and gated:
            scale = _padded(scale, size, inner, gated, 1)
    if scale is not None and case.format == MXFP4:
        values = values.view(torch.float4_e2m1fn_x2)  # AITER chooses its kernels by dtype
        scale = aiter.e8m0_shuffle(scale.flatten(0, 1)).view(torch.float8_e8m0fnu)
    elif scale is not None:
        scale = scale.clone()  # a slice would keep all the other ranks' scales alive
    # Last, because the mark that it leaves on the tensor does not survive a view.
    return aiter.shuffle_weight(values, layout=(16, 16)), scale


def _padded(part: Tensor, size: int, inner: int, gated: bool, fill: int) -> Tensor:
    """Gate and up rows are padded apart, and the down matrix along its columns."""
    if gated:
        return torch.nn.functional.pad(part.unflatten(1, (2, size)), (0, 0, 0, inner - size), value=fill).flatten(1, 2)
    return torch.nn.functional.pad(part, (0, part.shape[2] * (inner - size) // size), value=fill)
