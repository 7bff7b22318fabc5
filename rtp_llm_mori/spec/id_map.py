"""What a launch needs to turn a model's expert ids into slots, and to count them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class IdMap(NamedTuple):
    table: Tensor  # [expert_num] int32: each expert's home slot
    counts: Tensor  # [expert_num] int64, which it adds to
    real_rows: Tensor  # [1] int32: rows of the caller's batch from here on are padding, and are not counted
    first_row: int = 0  # where in that batch these ids begin

    def apply_on_cpu(self, ids: Tensor) -> Tensor:
        """The layer has already refused ids past the last expert. NumPy is far quicker over arrays this small."""
        given = ids.numpy()
        real = given[: max(int(self.real_rows.numpy()[0]) - self.first_row, 0)]
        np.add.at(self.counts.numpy(), real[real >= 0], 1)
        return torch.from_numpy(np.where(given >= 0, self.table.numpy().take(given, mode="clip"), -1))
