"""How many blocks and warps MoRI's kernels are launched with."""

import os
from dataclasses import dataclass
from typing import Literal

from rtp_llm_mori.case import Case
from rtp_llm_mori.routers.mori.buffers import Buffers

Phase = Literal["dispatch", "combine"]
MODE_VARIABLE = "MORI_EP_LAUNCH_CONFIG_MODE"
_MOST_WARPS = 16
_LDS_WORDS = 63 * 1024 // 4  # of a block's 64 KiB, what the kernels leave for the launch to ask for


@dataclass(frozen=True)
class Geometry:
    blocks: int
    warps: int  # in each block
    rdma_blocks: int = 0  # how many of the blocks talk to other nodes

    def checked(self, case: Case) -> "Geometry":
        """Every geometry passes through here, wherever it came from: MoRI hangs or loses tokens on a bad one."""
        rules = (
            ("blocks", 1, case.hardware.processors, "each waits for the others, so all must be on the card at once"),
            ("warps", 1, most_warps(case), "a block has no room for more"),
            ("rdma_blocks", 1, self.blocks - 1, "some blocks must serve other nodes, and some this one")
            if len(case.ranks_per_node) > 1
            else ("rdma_blocks", 0, 0, "there is one node"),
        )
        for name, lowest, highest, reason in rules:
            if type(value := getattr(self, name)) is not int or not lowest <= value <= highest:
                raise ValueError(f"{self} is refused: {name} must be from {lowest} to {highest}, because {reason}")
        return self

    def clamped(self, case: Case) -> "Geometry":
        """Shrunk to fit the card, with the same share of RDMA blocks."""
        blocks = min(self.blocks, case.hardware.processors)
        rdma_blocks = self.rdma_blocks and max(1, self.rdma_blocks * blocks // self.blocks)
        return Geometry(blocks, min(self.warps, most_warps(case)), rdma_blocks)


def most_warps(case: Case) -> int:
    """Dispatch asks for a word of LDS for each expert of a rank, and for each warp one more per expert and rank."""
    experts = case.placement.most_per_rank
    return min(_MOST_WARPS, (_LDS_WORDS - experts) // (experts + case.placement.ep_size))


def default(phase: Phase, size: int, case: Case) -> Geometry:
    """For a round of `size` tokens a rank. It follows the trend of the tables that MoRI ships."""
    if len(case.ranks_per_node) > 1:
        blocks = 64 if phase == "combine" or size <= 256 else 128 if size <= 512 else 256
        return Geometry(blocks, 8, blocks // 2).clamped(case)
    if phase == "combine":
        return Geometry(64, 8).clamped(case)
    # A warp sends one slot at a time, so give each slot its own while they last.
    slots = size * case.config.moe_k
    blocks = min(-(-slots // 4), 256, case.hardware.processors)
    return Geometry(blocks, max(4, -(-slots // blocks))).clamped(case)


def candidates(phase: Phase, size: int, case: Case) -> list[Geometry]:
    """What is worth timing, the default first."""
    shares = (4, 2, 1.5) if len(case.ranks_per_node) > 1 else (None,)
    grid = [
        Geometry(blocks, warps, int(blocks / share) if share else 0).clamped(case)
        for blocks in (32, 64, 80, 128, 192, 256)
        for warps in (4, 8, 16)
        for share in shares
    ]
    return [geometry.checked(case) for geometry in dict.fromkeys([default(phase, size, case), *grid])]


class MoriTables:
    """MoRI's own tuning tables. Its AUTO mode applies them unclamped, so the look-up is done here instead."""

    def __init__(self, buffers: Buffers) -> None:
        from mori.ops.tuning_config import TuningConfigManager, detect_gpu_model

        self._buffers, case = buffers, buffers.case
        self._tables = TuningConfigManager.get_instance(
            case.hardware.arch, buffers.kernel, case.placement.ep_size, detect_gpu_model()
        )

    @staticmethod
    def asked_for() -> bool:
        mode = os.environ.get(MODE_VARIABLE, "MANUAL")
        if mode not in ("MANUAL", "AUTO"):
            raise ValueError(f"{MODE_VARIABLE} is {mode!r}; set it to MANUAL or AUTO")
        return mode == "AUTO"

    def find(self, phase: Phase, size: int) -> Geometry | None:
        buffers, tables, config = self._buffers, self._tables, self._buffers.case.config
        rules, dtype, keys = (
            (tables.dispatch_rules, buffers.dispatch_dtype, {})
            if phase == "dispatch"
            else (tables.combine_rules, buffers.combine_dtype, {"zero_copy": buffers.zero_copy, "quant_type": "none"})
        )
        rule = tables.lookup(rules, dtype, size, config.hidden_size, topk=config.moe_k, **keys)
        return rule and Geometry(rule.block_num, rule.warp_per_block, rule.rdma_block_num).clamped(buffers.case)
