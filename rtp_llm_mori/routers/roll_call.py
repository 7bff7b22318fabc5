"""Comparing the ranks' tags, for a router that does not send them with its rows."""

import torch
from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.tag import TAG_WORDS, Tag


class RollCall:
    """One small all-gather before each round. Its size is fixed, so it is sound whatever the ranks' plans are."""

    def __init__(self, case: LayerSpec, coordinator: Coordinator, error_flags: ErrorFlags) -> None:
        self._coordinator, self._error_flags = coordinator, error_flags
        self._device = device = case.hardware.device
        self.communicator = coordinator.connect(device)
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            from rtp_llm_mori.kernels.tag import Stamp, VoidUnlessAlike

            self._stamp = Stamp(torch.int32, device)
            self._void = VoidUnlessAlike(coordinator.rank, coordinator.size, error_flags.mismatches, case.dtype, device)

    def gather(self, tag: Tag) -> Tensor:
        """Every rank's tag."""
        if self.on_gpu:
            self._stamp(mine := torch.empty(1, TAG_WORDS, dtype=torch.int32, device=self._device), tag)
        else:
            mine = tag.words()[None]
        with self._coordinator.translate_errors(f"starting a round of layer {tag.layer}"):
            return self.communicator.all_gather(mine)

    def calls_off(self, tags: Tensor) -> bool:
        """On the CPU all ranks see a mismatch at once. They must then skip the round: gloo aborts on unequal sizes."""
        return not self.on_gpu and bool(self._error_flags.compare(tags[self._coordinator.rank], tags).any())

    def check(self, tags: Tensor, out: Tensor) -> None:
        """A GPU runs the round regardless, and makes its `out` NaN afterwards."""
        if self.on_gpu:
            self._void(tags, out)
