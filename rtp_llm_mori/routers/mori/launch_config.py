"""How MoRI's kernels are launched. A phase is "dispatch" or "combine"."""

import os
from dataclasses import dataclass, replace
from itertools import product

import torch

from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.mori.buffers import Buffers, Kernel
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.utils.intmath import cdiv

PHASES = ("dispatch", "combine")
MODE_VARIABLE = "MORI_EP_LAUNCH_CONFIG_MODE"
FEWEST_WARPS = 3  # with fewer, IntraNodeLL sends routes and no tokens
_MOST_WARPS = 16
_LDS_WORDS = 63 * 1024 // 4  # of a block's 64 KiB, what the kernels leave for the launch to ask for


@dataclass(frozen=True)
class LaunchConfig:
    blocks: int
    warps: int  # in each block
    rdma_blocks: int = 0  # how many of the blocks talk to other nodes
    zero_copy: bool = False  # peers read the results from where the executor wrote them

    def keywords(self) -> dict[str, int]:
        return {"block_num": self.blocks, "rdma_block_num": self.rdma_blocks, "warp_per_block": self.warps}


def check(phase: str, launch: LaunchConfig, buffers: Buffers) -> None:
    """Every launch config passes through here, wherever it came from: MoRI hangs or loses tokens on a bad one."""
    rules = (
        ("blocks", 1, buffers.case.hardware.num_sms, "each waits for the others, so all must be on the card"),
        ("warps", FEWEST_WARPS, most_warps(buffers.case), "fewer can lose tokens, and a block has no room for more"),
        ("rdma_blocks", 1, launch.blocks - 1, "some blocks must serve other nodes, and some this one")
        if buffers.nodes > 1
        else ("rdma_blocks", 0, 0, "there is one node"),
    )
    for name, lowest, highest, reason in rules:
        if type(value := getattr(launch, name)) is not int or not lowest <= value <= highest:
            raise ValueError(f"{launch} is refused: {name} must be from {lowest} to {highest}, because {reason}")
    if launch.zero_copy and not _offers_zero_copy(phase, buffers):
        raise ValueError(f"{launch} is refused: zero_copy must be false, except for combine on one node")


def most_warps(case: LayerSpec) -> int:
    """Dispatch asks for a word of LDS for each expert of a rank, and for each warp one more per expert and rank."""
    experts = case.placement.most_per_rank
    return min(_MOST_WARPS, (_LDS_WORDS - experts) // (experts + case.placement.ep_size))


def default(phase: str, size: int, buffers: Buffers) -> LaunchConfig:
    """For a round of `size` tokens a rank. It follows the trend of the tables that MoRI ships."""
    if buffers.nodes > 1:
        blocks = 64 if phase == "combine" or size <= 256 else 128 if size <= 512 else 256
        launch = LaunchConfig(blocks, 8, blocks // 2)
    elif phase == "combine":
        launch = LaunchConfig(64, 8, zero_copy=True)
    elif buffers.kernel is Kernel.IntraNodeLL:
        launch = LaunchConfig(min(size, 128), 9)  # a block sends one token at a time
    else:
        slots = size * buffers.case.config.moe_k  # a warp sends one at a time
        blocks = min(cdiv(slots, 4), 256, buffers.case.hardware.num_sms)
        launch = LaunchConfig(blocks, max(4, cdiv(slots, blocks)))
    return _clamped(launch, buffers.case)


def candidates(phase: str, size: int, buffers: Buffers) -> list[LaunchConfig]:
    """What is worth timing, the default first."""
    zero_copy = (True, False) if _offers_zero_copy(phase, buffers) else (False,)
    sixths = (3, 4, 2) if buffers.nodes > 1 else (0,)
    grid = (
        _clamped(LaunchConfig(blocks, warps, blocks * share // 6, direct), buffers.case)
        for share, warps, blocks, direct in product(sixths, (8, 4, 16), (64, 128, 256, 32, 80, 192), zero_copy)
    )
    return list(dict.fromkeys([default(phase, size, buffers), *grid]))


class MoriTables:
    """MoRI's own tuning tables. Its AUTO mode applies them unclamped, so the look-up is done here instead."""

    def __init__(self, buffers: Buffers) -> None:
        from mori.ops.tuning_config import TuningConfigManager, detect_gpu_model

        self._buffers, case = buffers, buffers.case
        self._tables = TuningConfigManager.get_instance(
            case.hardware.arch, buffers.kernel.name, case.placement.ep_size, detect_gpu_model()
        )

    @staticmethod
    def asked_for() -> bool:
        mode = os.environ.get(MODE_VARIABLE, "MANUAL")
        if mode not in ("MANUAL", "AUTO"):
            raise ValueError(f"{MODE_VARIABLE} is {mode!r}; set it to MANUAL or AUTO")
        return mode == "AUTO"

    def find(self, phase: str, size: int) -> LaunchConfig | None:
        buffers, tables, config = self._buffers, self._tables, self._buffers.case.config
        zero_copy = _offers_zero_copy(phase, buffers)
        if phase == "dispatch":
            dtype = torch.float4_e2m1fn_x2 if buffers.wire is Quantization.MXFP4 else buffers.dispatch_dtype
            rule = tables.lookup(tables.dispatch_rules, dtype, size, buffers.width, topk=config.moe_k)
        else:
            keys = {"zero_copy": zero_copy, "quant_type": "none", "topk": config.moe_k}
            rule = tables.lookup(tables.combine_rules, buffers.combine_dtype, size, config.hidden_size, **keys)
        if rule is None:
            return None
        return _clamped(LaunchConfig(rule.block_num, rule.warp_per_block, rule.rdma_block_num, zero_copy), buffers.case)


def _offers_zero_copy(phase: str, buffers: Buffers) -> bool:
    return phase == "combine" and buffers.nodes == 1


def _clamped(launch: LaunchConfig, case: LayerSpec) -> LaunchConfig:
    """Made to fit the card, with the same share of RDMA blocks."""
    blocks = min(launch.blocks, case.hardware.num_sms)
    warps = min(max(launch.warps, FEWEST_WARPS), most_warps(case))
    rdma_blocks = launch.rdma_blocks and max(1, launch.rdma_blocks * blocks // launch.blocks)
    return replace(launch, blocks=blocks, warps=warps, rdma_blocks=rdma_blocks)
