"""Errors that only the device can see, brought to the host without a wait."""

from enum import IntEnum

import torch
from torch import Tensor

from rtp_llm_mori.spec.tag import TAG_WORDS

_LAYER = "this rank was in layer {mine} and another in layer {theirs}; all must call the same layers in the same order"
_PLAN = (
    "this rank's plan has room for {mine} tokens a rank and another's for {theirs}; "
    "give every rank the same counts, and replay a graph only under the plan it was captured with"
)
_PLACEMENT = "this rank's experts are in placement {mine} and another's in placement {theirs}; all must move together"
_STEP = "this rank was in step {mine} and another of its tensor-parallel group in step {theirs}; one skipped a layer"
_HELD = "this rank held {mine} tokens and another of its tensor-parallel group {theirs}; they must hold the same ones"
# For each word of a round's tag, and then of a tensor-parallel gather's.
_MISMATCHES = (_LAYER, _PLAN, _PLACEMENT, _HELD, _LAYER, _PLAN, _STEP, _HELD)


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
        # For each of `_MISMATCHES`: 0, or this rank's value in the upper half and another rank's in the lower.
        self.mismatches = torch.zeros(2 * TAG_WORDS, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._mismatched = self.mismatches.numpy().data
        self._messages = {
            ErrorFlag.BAD_ID: f"topk_ids held an id past the last expert, {expert_num - 1}; "
            f"ids must be below expert_num ({expert_num}), or negative for an empty slot",
            ErrorFlag.OVERFLOW: "more rows arrived than the step's plan allows; "
            "give every rank the same counts, and replay a graph only under the plan it was captured with",
        }

    def report(self, flag: ErrorFlag) -> None:
        self._seen[flag] = 1

    def compare(self, mine: Tensor, tags: Tensor, first: int = 0) -> Tensor:
        """Which rows of `tags` differ from `mine`, on the CPU. What differs goes to `mismatches[first:]`."""
        ours, theirs = mine.numpy(), tags.numpy()
        differ = theirs != ours
        for row, word in zip(*differ.nonzero(), strict=True):
            self._mismatched[first + word] = int(ours[word]) << 32 | int(theirs[row, word]) & 0xFFFFFFFF
        return torch.from_numpy(differ.any(1))

    def take_mismatch(self) -> str | None:
        """How this rank has been out of step with another since the last call, if it has."""
        if not any(self._mismatched):
            return None
        found = []
        for word, both in enumerate(self._mismatched):
            if both:
                self._mismatched[word] = 0
                found.append(_MISMATCHES[word].format(mine=both >> 32 & 0xFFFFFFFF, theirs=both & 0xFFFFFFFF))
        return f"ranks are out of step, so results are NaN: {'; and '.join(dict.fromkeys(found))}"

    def take(self) -> str | None:
        """What has been reported since the last call, if anything."""
        if not any(self._seen):
            return None
        found = [flag for flag in ErrorFlag if self._seen[flag]]
        for flag in found:
            self._seen[flag] = 0
        return "; ".join(self._messages[flag] for flag in found)
