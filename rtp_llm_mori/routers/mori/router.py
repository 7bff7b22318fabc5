"""Dispatch and combine on MoRI's kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.case import Case
from rtp_llm_mori.faults import Faults
from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.peers import Peers
from rtp_llm_mori.routers.base import Handle, Router
from rtp_llm_mori.routers.mori.buffers import WAVE, Buffers
from rtp_llm_mori.routers.mori.geometry import Geometry, MoriTables, Phase, default, most_warps
from rtp_llm_mori.routers.mori.library import why_unusable
from rtp_llm_mori.routers.mori.numbering import numbering
from rtp_llm_mori.routers.mori.wrapper import HEAP
from rtp_llm_mori.rows import Rows

_ARCHS = ("gfx942", "gfx950")
_MOST_PER_NODE = 8


@dataclass
class MoriHandle(Handle):
    ids: Tensor  # as sent, which is what combine takes
    launch: dict[str, int]  # combine's geometry


class _Launches(NamedTuple):
    dispatch: dict[str, int]
    combine: dict[str, int]


class MoriRouter(Router):
    """A round is one launch that prepares the ids, MoRI's dispatch and combine, and one copy out of its buffer."""

    is_mori = True
    can_stall = True

    def __init__(self, case: Case, peers: Peers, faults: Faults, wire: Quantization | None) -> None:
        super().__init__(case, peers, faults, wire)
        self.buffers = buffers = Buffers(case, wire)
        hidden, device = case.config.hidden_size, case.hardware.device
        with peers.together("preparing a MoRI router"):
            self._tables = MoriTables(buffers) if MoriTables.asked_for() else None
            self._to_mori, self._from_mori = numbering(case, faults)
        self._op = HEAP.open(buffers, peers)
        # Whole, however small the round: combine reads as many rows as arrived.
        self._summands = (
            self._op.get_registered_combine_input_buffer(buffers.combine_dtype)
            if buffers.zero_copy
            else torch.empty(self._op.max_num_tokens_to_recv(), hidden, dtype=buffers.combine_dtype, device=device)
        )
        self._carrier = buffers.dispatch_dtype
        self._widens = buffers.combine_dtype != case.dtype
        self._results = torch.empty_like(self._summands, dtype=case.dtype) if self._widens else self._summands
        self._overrides: dict[Phase, dict[int, Geometry]] = {"dispatch": {}, "combine": {}}
        # By the size of a round. Slicing five buffers anew would take longer than launching a kernel.
        self._launches: dict[int, _Launches] = {}
        self._views: dict[int, tuple[Rows, Tensor]] = {}

    @classmethod
    def declines(cls, case: Case) -> str | None:
        if reason := why_unusable():
            return reason
        if case.hardware.arch not in _ARCHS:
            return f"It needs an AMD GPU ({' or '.join(_ARCHS)}), and the experts are on {case.hardware.arch}."
        if case.config.moe_k >= WAVE:
            return f"MoRI takes a moe_k below {WAVE}, not {case.config.moe_k}."
        if most_warps(case) < 1:
            return f"MoRI's dispatch has no room for {case.placement.most_per_rank} experts a rank; use more ranks."
        if (most := max(case.ranks_per_node)) > _MOST_PER_NODE:
            return f"MoRI serves at most {_MOST_PER_NODE} ranks on a node, not {most}."
        return None

    def geometry(self, phase: Phase, size: int) -> Geometry:
        """The nearest override at or above `size`, else MoRI's table in AUTO mode, else the default."""
        overrides = self._overrides[phase]
        if covering := [limit for limit in overrides if limit >= size]:
            return overrides[min(covering)]
        found = self._tables.find(phase, size) if self._tables else None
        return (found or default(phase, size, self.case)).checked(self.case)

    def override(self, phase: Phase, size: int, geometry: Geometry) -> None:
        """Use `geometry` for rounds of up to `size` tokens a rank. Graphs keep what they were captured with."""
        self._overrides[phase][size] = geometry.checked(self.case)
        self._launches.clear()

    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> MoriHandle:
        launches = self._launches.get(size) or self._plan_launches(size)
        ids, weights = self._to_mori(tokens.ids, tokens.weights)
        x = tokens.x if tokens.x.dtype == self._carrier else tokens.x.view(self._carrier)
        arrived = self._op.dispatch(x, weights, tokens.scale, ids, **launches.dispatch)
        rows, results = self._views.get(size) or self._slice(size, tokens.x.dtype, *arrived)
        if self._from_mori:
            rows = rows._replace(ids=self._from_mori(rows.ids, rows.weights)[0])
        return MoriHandle(rows, results, out, ids, launches.combine)

    def combine(self, handle: MoriHandle) -> None:  # type: ignore[override]
        if self._widens:
            self._summands[: len(handle.results)] = handle.results
        sums, _ = self._op.combine(self._summands, None, handle.ids, **handle.launch)
        if tokens := handle.out.shape[0]:
            handle.out.copy_(sums[:tokens])

    def close(self) -> None:
        self._views.clear()
        self._summands = self._results = torch.empty(0)
        HEAP.release(self.peers)

    def _plan_launches(self, size: int) -> _Launches:
        keywords = (
            {"block_num": geometry.blocks, "rdma_block_num": geometry.rdma_blocks, "warp_per_block": geometry.warps}
            for geometry in (self.geometry("dispatch", size), self.geometry("combine", size))
        )
        return self._launches.setdefault(size, _Launches(*keywords))

    def _slice(
        self, size: int, dtype: torch.dtype, x: Tensor, weights: Tensor, scale: Tensor, ids: Tensor, count: Tensor
    ) -> tuple[Rows, Tensor]:
        """MoRI's buffers never move. Executors size their work by the rows they see, so show only this round's."""
        bound = self.peers.size * size
        scales = scale[:bound] if self.buffers.wire else None
        rows = Rows(x[:bound].view(dtype), weights[:bound], ids[:bound], scales, count)
        return self._views.setdefault(size, (rows, self._results[:bound]))


class MoriEpIntranodeRouter(MoriRouter):
    """MoRI's IntraNode kernels. The executor writes its results where the peers read them."""

    name = "mori_intranode"

    @classmethod
    def declines(cls, case: Case) -> str | None:
        nodes = len(case.ranks_per_node)
        return f"It serves one node, and the ranks are on {nodes}." if nodes > 1 else super().declines(case)


class MoriEpInternodeRouter(MoriRouter):
    """MoRI's InterNodeV1 kernels: a token crosses to another node once, by RDMA, and fans out there."""

    name = "mori_internode"

    @classmethod
    def declines(cls, case: Case) -> str | None:
        nodes, each = len(case.ranks_per_node), case.ranks_per_node[0]
        if nodes == 1:
            return "All ranks are on one node."
        if set(case.ranks_per_node) != {each} or each & (each - 1):
            return f"It needs the same power of two of consecutive ranks on each node, not {case.ranks_per_node}."
        if nodes > case.config.moe_k:
            # EpCombineAll keeps a pointer for each node in an array of moe_k, so warps would overwrite each other's.
            return f"MoRI combines over at most moe_k ({case.config.moe_k}) nodes, and there are {nodes}."
        return super().declines(case)
