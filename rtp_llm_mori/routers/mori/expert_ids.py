"""Expert ids as MoRI wants them: int32, with expert e on rank e // E."""

from collections.abc import Callable

import torch
from torch import Tensor

from rtp_llm_mori.spec.error_flags import ErrorFlag, ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec

Remap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # ids and weights, to int32 ids and float32 weights


def id_remaps(case: LayerSpec, error_flags: ErrorFlags) -> tuple[Remap, Remap | None]:
    """To MoRI's ids, and back if they differ from ours. A rank with fewer than E experts leaves a gap.

    10 experts on 4 ranks, ours:   0 1 2 | 3 4 5 | 6 7 | 8 9
                           MoRI's: 0 1 2 | 3 4 5 | 6 7 | 9 10
    """
    placement, device = case.placement, case.hardware.device
    stride, ranks = placement.most_per_rank, range(placement.ep_size)
    theirs = [rank * stride + row for rank in ranks for row in range(len(placement.experts_of(rank)))]
    ours = {their_id: our_id for our_id, their_id in enumerate(theirs)}
    build = _on_gpu if device.type == "cuda" else _on_cpu
    there = build(theirs, case, error_flags.flags[ErrorFlag.BAD_ID :])
    if theirs[-1] < len(theirs):
        return there, None
    return there, build([ours.get(their_id, -1) for their_id in range(theirs[-1] + 1)], case, None)


def _on_gpu(table: list[int], case: LayerSpec, flag: Tensor | None) -> Remap:
    from rtp_llm_mori.kernels.remap_ids import IdRemap

    return IdRemap(torch.tensor(table, dtype=torch.int32, device=case.hardware.device), case.dtype, flag)


def _on_cpu(table: list[int], case: LayerSpec, flag: Tensor | None) -> Remap:
    """Here the layer has already refused ids past the last expert."""
    lookup = torch.tensor([*table, -1], dtype=torch.int32, device=case.hardware.device)
    return lambda ids, weights: (lookup[ids.clamp(min=-1)], weights.float())
