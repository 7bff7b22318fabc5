"""Weights as AITER reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rtp_llm_mori.executors.aiter.library import load
from rtp_llm_mori.executors.aiter.problem import FP4, Problem
from rtp_llm_mori.formats import FP8_BLOCK, FP8_CHANNEL, MXFP4, Matrix
from rtp_llm_mori.formats.fp8 import FP8_DTYPES, to_encoding
from rtp_llm_mori.spec.layer_spec import LayerSpec

_E8M0_ONE = 127


def repack(case: LayerSpec, problem: Problem, matrix: Matrix, bias: Tensor | None, gated: bool) -> dict[str, Tensor]:
    """One matrix of each expert, padded and shuffled, by the names of `fused_moe`'s arguments.

    It shares no memory with `matrix`, and row e of each tensor holds all of expert e and nothing else.
    """
    values, scale, config = matrix.values, matrix.scale, case.config
    widths = [(config.hidden_size, problem.hidden), (config.intermediate_size, problem.inner)]
    (columns, padded_columns), (rows, padded_rows) = widths if gated else widths[::-1]
    number, halves = (1, 2) if gated else (2, 1)

    def padded(part: Tensor, fill: int, widen: bool = True) -> Tensor:
        """A copy, with gate and up padded apart. A column may stand for any number of values."""
        more = part.shape[2] * (padded_columns - columns) // columns if widen else 0
        return F.pad(part.unflatten(1, (halves, rows)), (0, more, 0, padded_rows - rows), value=fill).flatten(1, 2)

    if scale is not None and values.dtype in FP8_DTYPES:
        values, scale = to_encoding(values, scale, case.fp8_dtype)
    if (rows, columns) != (padded_rows, padded_columns):
        values = padded(values.view(torch.uint8), 0).view(values.dtype)

    parts, shuffle = {}, load().shuffle
    if scale is not None and case.format == MXFP4:
        values, scale = values.view(FP4), padded(scale, _E8M0_ONE)  # AITER chooses its kernels by dtype
        layout = (len(values), True, gated) if problem.interleaved else ()
        # Its tiles are 32 rows high, so none spans two experts.
        shuffled = shuffle.shuffle_scale(scale.flatten(0, 1), *layout)
        parts[f"w{number}_scale"] = shuffled.view(scale.shape).view(torch.float8_e8m0fnu)
    elif scale is not None and case.format == FP8_CHANNEL:
        parts[f"w{number}_scale"] = padded(scale, 1, widen=False)
    elif scale is not None and case.format == FP8_BLOCK:
        parts[f"w{number}_scale"] = scale.clone()  # a slice would keep all the other ranks' scales alive
    if problem.has_bias:  # gate and then up, in either layout
        bias = torch.zeros(len(values), halves * rows, device=values.device) if bias is None else bias
        parts[f"bias{number}"] = padded(bias.float()[:, :, None], 0, widen=False).flatten(1)
    # Last, because the marks that it leaves on the tensor do not survive a view.
    if problem.interleaved:
        return parts | {f"w{number}": shuffle.shuffle_weight_a16w4(values, 16, gated)}
    return parts | {f"w{number}": shuffle.shuffle_weight(values, layout=(16, 16))}
