"""From an engine's `w13_*` and `w2_*` parameters, as its loader leaves them, to `ExpertWeights`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rtp_llm_mori import Activation, ExpertWeights, MoeConfig
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE, FP8_DTYPES
from rtp_llm_mori.formats.int4_layouts import COMPRESSED_TENSORS, WHOLE_ROW, runnable_group_size
from rtp_llm_mori.utils.intmath import cdiv

_MATRICES = {"w13": "gate_up", "w2": "down"}
# The end of a parameter's name, and that of its field. Tokens get scales of their own as they come, so a
# checkpoint's calibrated ones go unused.
_PARTS = {
    "weight": "",
    "weight_packed": "",
    "weight_scale": "_scale",
    "weight_scale_inv": "_scale",
    "weight_zero_point": "_zero",
    "weight_scale_2": "_global_scale",
    "weight_global_scale": "_global_scale",
    "bias": "_bias",
    "weight_bias": "_bias",
    "input_scale": None,
    "input_global_scale": None,
    "weight_shape": None,
    # These are made for every checkpoint of their kind, and filled only by those that are refused.
    "weight_scale1": None,
    "weight_g_idx": None,
    "g_idx_sort_indices": None,
}


def expert_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: it for name, it in module.named_parameters(recurse=False) if name.partition("_")[0] in _MATRICES}


def unreadable_integers(scheme: Any) -> Iterator[str]:
    """`scheme` has compressed-tensors' names for its settings."""
    if scheme.num_bits != 4:
        yield f"the experts are {scheme.num_bits}-bit integers, and the plugin runs only 4-bit ones"
    if scheme.actorder not in (None, False, "static", "weight"):
        yield "the checkpoint reorders the experts' inputs (actorder), which the plugin cannot follow"
    runnable_group_size(scheme.group_size or WHOLE_ROW)


def unreadable(module: nn.Module, is_sharded: bool) -> Iterator[str]:
    """Why `take_weights` would fail, known as soon as the parameters exist. A sharded rank has part of each expert."""
    parameters = expert_parameters(module)
    if unknown := [name for name in parameters if name.partition("_")[2] not in _PARTS]:
        yield f"the experts have tensors that would be ignored: {', '.join(unknown)}"
    scale = parameters.get("w2_weight_scale_inv", parameters.get("w2_weight_scale"))
    values = parameters.get("w2_weight")
    if scale is None or values is None or values.dtype == torch.uint8:
        return
    _, hidden, width = values.shape
    if values.dtype not in FP8_DTYPES:
        yield f"the experts are {values.dtype} with scales, and the plugin reads only FP8 and FP4 that way"
    elif scale.dim() < 3 or scale.shape[1:] == (hidden, 1):
        return
    elif is_sharded and width % FP8_BLOCK_SIZE:
        yield f"each rank's {width} rows of an expert cut FP8 blocks of {FP8_BLOCK_SIZE}; turn on expert parallelism"
    elif scale.shape[1:] != (cdiv(hidden, FP8_BLOCK_SIZE), cdiv(width, FP8_BLOCK_SIZE)):
        yield f"the FP8 experts' scales are for blocks other than {FP8_BLOCK_SIZE} x {FP8_BLOCK_SIZE}"


def take_weights(module: nn.Module, config: MoeConfig, interleaved: bool) -> ExpertWeights:
    """Move the experts out of `module`, so that it keeps no copy. `interleaved` gate and up rows take turns."""
    fields = {}
    for name, parameter in expert_parameters(module).items():
        matrix, _, part = name.partition("_")
        if (ending := _PARTS[part]) is not None:
            tensor = parameter.data.mT if getattr(parameter, "is_transposed", False) else parameter.data
            is_divisor = part == "weight_global_scale"  # compressed-tensors'
            fields[_MATRICES[matrix] + ending] = tensor.reciprocal() if is_divisor else tensor
        parameter.data = parameter.data.new_empty(0)

    projections = 2 if Activation.of(config).gated else 1
    hidden = (config.hidden_size, fields["down"].shape[1])  # the size, and what the engine padded it to
    width = (config.intermediate_size, fields["gate_up"].shape[1] // projections)
    for name in _MATRICES.values():
        if fields[name].dtype == torch.int32:
            fields |= _int4(name, fields)
        elif fields[name].dtype in FP8_DTYPES and (scale := fields[f"{name}_scale"]).dim() < 3:
            fields[f"{name}_scale"] = _by_row(scale, rows=fields[name].shape[1])
    for name, tensor in fields.items():
        if name.startswith("down"):
            fields[name] = _unpadded(tensor, hidden, width)
        else:
            each = [tensor[:, 0::2], tensor[:, 1::2]] if interleaved else tensor.chunk(projections, 1)
            unchanged = not interleaved and hidden[0] == hidden[1] and width[0] == width[1]
            fields[name] = tensor if unchanged else torch.cat([_unpadded(it, width, hidden) for it in each], 1)
    return ExpertWeights(**fields)


def _int4(name: str, fields: dict[str, Tensor]) -> dict[str, Tensor]:
    words, scales, zeros = fields[name], fields[f"{name}_scale"], fields.get(f"{name}_zero")
    group_size = 8 * words.shape[2] // scales.shape[2] if scales.shape[2] > 1 else WHOLE_ROW
    experts = [
        COMPRESSED_TENSORS.read(words[e], scales[e], None if zeros is None else zeros[e], group_size)
        for e in range(len(words))
    ]
    parts = zip(("", "_scale", "_zero"), zip(*experts, strict=True), strict=False)
    return {name + ending: torch.stack(each) for ending, each in parts if each[0] is not None}


def _by_row(scale: Tensor, rows: int) -> Tensor:
    """One scale for each expert, projection or row, as [experts, rows, 1]."""
    scale = scale.unsqueeze(1) if scale.dim() == 1 else scale
    return scale.repeat_interleave(rows // scale.shape[1], 1).unsqueeze(2)


def _unpadded(tensor: Tensor, *sizes: tuple[int, int]) -> Tensor:
    """Keep the same share of each axis after the first, be it of values, of bytes or of blocks."""
    for axis, (size, padded) in enumerate(sizes[: tensor.dim() - 1], start=1):
        tensor = tensor.narrow(axis, 0, cdiv(tensor.shape[axis] * size, padded))
    return tensor
