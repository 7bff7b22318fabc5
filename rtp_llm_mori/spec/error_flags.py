"""Errors that only the device can see, brought to the host without a wait."""

from enum import IntEnum

import torch


class ErrorFlag(IntEnum):
    BAD_ID = 0
    OVERFLOW = 1


class ErrorFlags:
    """One int32 flag for each `ErrorFlag`. A kernel reports by storing 1 to `flags[flag]`.

    On a GPU the flags are pinned host memory, so a healthy call costs no copy and no wait.
    """

    def __init__(self, device: torch.device, expert_num: int) -> None:
        self.flags = torch.zeros(len(ErrorFlag), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._seen = self.flags.numpy().data  # reading a memoryview is far quicker than reading a tensor
        self._messages = {
            ErrorFlag.BAD_ID: f"topk_ids held an id past the last expert, {expert_num - 1}; "
            f"ids must be below expert_num ({expert_num}), or negative for an empty slot",
            ErrorFlag.OVERFLOW: "more rows arrived than the step's plan allows; "
            "give every rank the same counts, and replay a graph only under the plan it was captured with",
        }

    def report(self, flag: ErrorFlag) -> None:
        self._seen[flag] = 1

    def take(self) -> str | None:
        """What has been reported since the last call, if anything."""
        if not any(self._seen):
            return None
        found = [flag for flag in ErrorFlag if self._seen[flag]]
        for flag in found:
            self._seen[flag] = 0
        return "; ".join(self._messages[flag] for flag in found)
