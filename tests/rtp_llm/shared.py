"""What both hosts need from libraries that want a GPU."""

import torch
import torch.nn.functional as F

from tests.aiter import layouts
from tests.rtp_llm.scenario import route


def e8m0_shuffle(scale):
    """AITER pads with whatever the memory held; 255 is NaN."""
    rows, columns = scale.shape
    return layouts.shuffle_scale(F.pad(scale, (0, -columns % 8, 0, -rows % 256), value=255))


class SelectTopk:
    def __init__(self, config):
        self._config = config

    def __call__(self, scores, topk_ids, topk_weights):
        assert topk_ids.dtype == torch.int32, "the ROCm kernel would leave these ids unwritten"
        weights, ids = route(scores, self._config)
        topk_weights.copy_(weights)
        topk_ids.copy_(ids)
