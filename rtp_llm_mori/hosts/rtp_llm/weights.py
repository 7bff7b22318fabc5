"""From the tensors that RTP-LLM's ROCm loader leaves back to `ExpertWeights`.

The loader has already put gate rows before up rows, and on gfx942 relabelled FP8 as FNUZ; both can stay.
It has also applied AITER's shuffles, which keep a tensor's shape and which only AITER can read.
"""

from typing import Any

import torch
from rtp_llm.utils.model_weight import W
from torch import Tensor

from rtp_llm_mori import ExpertWeights
from rtp_llm_mori.formats import FP8_BLOCK
from rtp_llm_mori.formats.fp8 import FP8_BLOCK_SIZE
from rtp_llm_mori.formats.mxfp4 import MX_BLOCK_SIZE
from rtp_llm_mori.utils.intmath import cdiv

QUARK_MXFP4 = "QuarkMXFP4"
QUANTIZATIONS = ("FP8_PER_BLOCK", "FP8_PER_CHANNEL_COMPRESSED", "FP8_PER_CHANNEL_QUARK", QUARK_MXFP4)
_EXPERT_KEYS = W.moe_w1.removesuffix(".kernel")  # begins the key of every tensor of either matrix


def quantization_of(model_config: Any) -> str | None:
    return model_config.quant_config.get_method() if model_config.quant_config else None


def take_weights(layer: dict[str, Tensor]) -> ExpertWeights:
    """Move the experts out of the host's dictionary, so that it keeps no copy."""
    known = (W.moe_w1, W.moe_w2, W.moe_s1, W.moe_s2)
    if unknown := [key for key in layer if key.startswith(_EXPERT_KEYS) and key not in known]:
        raise ValueError(f"the experts have tensors that would be ignored: {', '.join(unknown)}")
    gate_up, gate_up_scale = _take_matrix(layer, W.moe_w1, W.moe_s1)
    down, down_scale = _take_matrix(layer, W.moe_w2, W.moe_s2)
    weights = ExpertWeights(gate_up, down, gate_up_scale, down_scale)
    if weights.format == FP8_BLOCK and down.shape[2] % FP8_BLOCK_SIZE:
        # When the host quantises at load time, a block then holds both gate and up rows.
        raise ValueError(
            f"FP8_PER_BLOCK needs experts whose width is a multiple of {FP8_BLOCK_SIZE}, not {down.shape[2]}"
        )
    return weights


def _take_matrix(layer: dict[str, Tensor], key: str, scale_key: str) -> tuple[Tensor, Tensor | None]:
    values, scale = _unshuffled(layer[key]), layer.pop(scale_key, None)
    experts, rows, columns = values.shape
    # The host's layer still reads the number of experts here. Its weight updates fail on this shape, as they must.
    layer[key] = values.new_empty(experts, 0, 0)
    if scale is not None and values.dtype == torch.uint8:
        blocks = 2 * columns // MX_BLOCK_SIZE
        scale = _unshuffled_scale(scale, experts * rows, blocks).reshape(experts, rows, blocks)
    return values, scale


def _unshuffled(values: Tensor) -> Tensor:
    """Undo `shuffle_weight(values, (16, 16))`, which stores tiles of 16 rows by 16 bytes one after another."""
    experts, rows, columns = values.shape
    tiles = values.view(torch.uint8).reshape(experts * rows // 16, -1, 16, 16)
    return tiles.transpose(1, 2).reshape(experts, rows, columns * values.itemsize).view(values.dtype)


def _unshuffled_scale(scale: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `e8m0_shuffle`, which pads and then permutes within tiles of 32 rows by 8 columns."""
    tiles_across = cdiv(columns, 8)
    tiles = scale.reshape(-1, tiles_across, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(-1, 8 * tiles_across)[:rows, :columns]
