"""What a router hands to an executor."""

from typing import NamedTuple

import torch
from torch import Tensor

ID_DTYPES = (torch.int32, torch.int64)


class Rows(NamedTuple):
    """R tokens with their routes. Every tensor is contiguous, and none may be written to.

    A slot counts only if its id is one of the reading rank's experts. Other slots, and rows from
    `count` on, may hold anything, NaN included, so they are skipped and never multiplied by zero.
    """

    x: Tensor  # [R, H] in the activation dtype, or codes where `scale` is given
    weights: Tensor  # [R, K] float32 or the activation dtype
    ids: Tensor  # [R, K] int32 or int64, global
    scale: Tensor | None = None  # see `Quantization`
    # [1] int32 on the device: how many leading rows are live; None is all. It hides `tuple.count`.
    count: Tensor | None = None  # type: ignore[assignment]
