"""Dispatch and combine on MoRI's kernels."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.timeout import synchronize
from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.base import Handle, Router
from rtp_llm_mori.routers.mori import launch_config
from rtp_llm_mori.routers.mori.buffers import WAVE, Buffers, Kernel
from rtp_llm_mori.routers.mori.heap import HEAP
from rtp_llm_mori.routers.mori.launch_config import LaunchConfig, MoriTables
from rtp_llm_mori.routers.mori.library import why_unusable
from rtp_llm_mori.routers.mori.packing import leading, packing_for
from rtp_llm_mori.routers.mori.timeouts import call_mori
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tag import TaggedRows
from rtp_llm_mori.spec.tunable import Knobs

_ARCHS = ("gfx942", "gfx950")
_MOST_PER_NODE = 8


class _Round(NamedTuple):
    """What rounds of one size share. Slicing five buffers anew would take longer than launching a kernel."""

    dispatch: dict[str, int]  # MoRI's keywords
    combine: dict[str, int]
    rows: Rows
    results: Tensor  # the first rows of `combine_input`
    combine_input: Tensor


@dataclass
class MoriHandle(Handle):
    ids: Tensor  # as sent, which is what combine takes
    round: _Round


class MoriRouter(Router):
    """A round is MoRI's dispatch between a launch that packs and one that unpacks, its combine, and one copy."""

    kernel: ClassVar[Kernel]
    asked_for_by = "use_mori_ep"
    can_stall = True
    checks_tags = True

    def __init__(
        self, case: LayerSpec, coordinator: Coordinator, error_flags: ErrorFlags, wire: Quantization | None
    ) -> None:
        super().__init__(case, coordinator, error_flags, wire)
        self.buffers = buffers = Buffers(case, self.kernel, wire)
        self._dispatch_dtype = buffers.dispatch_dtype
        self._rounds: dict[int, _Round] = {}
        self._private: Tensor | None = None
        with coordinator.all_or_none("preparing a MoRI router"):
            self._tables = MoriTables(buffers) if MoriTables.asked_for() else None
            self._packing = packing_for(buffers, error_flags)
        self._op = HEAP.open(buffers, coordinator)
        call_mori("MoRI's first round", self._first_round, case.hardware.device, coordinator)

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        if reason := why_unusable():
            return reason
        if case.hardware.arch not in _ARCHS:
            return f"It needs an AMD GPU ({' or '.join(_ARCHS)}), and the experts are on {case.hardware.arch}."
        if case.config.moe_k >= WAVE:
            return f"MoRI takes a moe_k below {WAVE}, not {case.config.moe_k}."
        if launch_config.most_warps(case) < launch_config.FEWEST_WARPS:
            return f"MoRI's dispatch has no room for {case.placement.most_per_rank} experts a rank; use more ranks."
        if (most := max(case.ranks_per_node)) > _MOST_PER_NODE:
            return f"MoRI serves at most {_MOST_PER_NODE} ranks on a node, not {most}."
        return None

    @classmethod
    def buffer_bytes(cls, case: LayerSpec) -> int:
        buffers = Buffers(case, cls.kernel, None)
        return buffers.heap_bytes + buffers.private_bytes

    @property
    def maps_ids(self) -> bool:
        return type(self).dispatch is MoriRouter.dispatch  # another might pass the rows on without their tag

    def default_settings(self, load: int) -> dict[str, Any]:
        return {
            phase: (self._tables and self._tables.find(phase, load)) or launch_config.default(phase, load, self.buffers)
            for phase in launch_config.PHASES
        }

    def candidate_settings(self, knob: str, load: int) -> list[LaunchConfig]:
        return launch_config.candidates(knob, load, self.buffers)

    def check_setting(self, knob: str, setting: LaunchConfig) -> None:
        launch_config.check(knob, setting, self.buffers)

    def pin(self, load: int, knobs: Knobs) -> None:
        super().pin(load, knobs)
        self._rounds.clear()
        self._plan_round(load)  # so that any buffer it needs is allocated outside a step

    def dispatch(self, tokens: Rows, size: int, out: Tensor) -> MoriHandle:
        planned, packing = self._rounds.get(size) or self._plan_round(size), self._packing
        tag = tokens.tag if isinstance(tokens, TaggedRows) else packing.untagged
        weights, labels, ids = packing.pack(tokens, tag)
        x = tokens.x if tokens.x.dtype == self._dispatch_dtype else tokens.x.view(self._dispatch_dtype)
        self._op.dispatch(x, weights, labels, ids, **planned.dispatch)
        packing.unpack(self._arrivals, planned.results.shape[0], tag, planned.combine_input)
        return MoriHandle(planned.rows, planned.results, out, ids, planned)

    def combine(self, handle: MoriHandle) -> None:  # type: ignore[override]
        sums, _ = self._op.combine(handle.round.combine_input, None, handle.ids, **handle.round.combine)
        if tokens := handle.out.shape[0]:
            handle.out.copy_(sums[:tokens])

    def close(self) -> None:
        self._rounds.clear()
        self._private = None
        del self._arrivals, self._registered, self._packing
        HEAP.release(self.coordinator, self.case.hardware.device)

    def _first_round(self) -> None:
        """An empty one, which loads the kernels outside any graph capture and shows where MoRI's buffers are."""
        packing, sending = self._packing, self.settings(1)["dispatch"].keywords()
        none = leading(packing.unpacked, 0)
        sent = (none.x.view(self._dispatch_dtype), *packing.pack(none, packing.untagged))
        x, weights, labels, ids, count = self._op.dispatch(*sent, **sending)
        self._arrivals = Rows(x.view(self.buffers.token_dtype), weights, ids, labels, count)
        self._registered = self._op.get_registered_combine_input_buffer(self.buffers.combine_dtype)
        planned = self._plan_round(1)
        packing.unpack(self._arrivals, len(planned.results), packing.untagged, planned.combine_input)
        self._op.combine(planned.combine_input, None, none.ids, **planned.combine)
        synchronize(self.case.hardware.device)

    def _plan_round(self, size: int) -> _Round:
        """Executors size their work by the rows that they see, so show no more than can arrive."""
        bound = self.coordinator.size * size
        rows = leading(self._packing.unpacked, bound)._replace(count=self._arrivals.count)
        dispatch, combine = (self.settings(size)[phase] for phase in launch_config.PHASES)
        combine_input = self._registered if combine.zero_copy else self._private_results()
        combining = combine.keywords() | {"use_external_inp_buf": int(not combine.zero_copy)}
        planned = _Round(dispatch.keywords(), combining, rows, combine_input[:bound], combine_input)
        return self._rounds.setdefault(size, planned)

    def _private_results(self) -> Tensor:
        """As long as MoRI's own buffer, because combine reads as many rows as arrived, whatever the plan said."""
        if self._private is None:
            with torch.inference_mode(False):
                self._private = torch.empty_like(self._registered)
        return self._private


class MoriEpIntranodeRouter(MoriRouter):
    """One node. The executor writes its results where the peers read them."""

    name = "mori_intranode"
    kernel = Kernel.IntraNode

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        nodes = len(case.ranks_per_node)
        return f"It serves one node, and the ranks are on {nodes}." if nodes > 1 else super().declines(case)


class MoriEpLowLatencyRouter(MoriEpIntranodeRouter):
    """One node, with a dispatch made for small batches."""

    name = "mori_low_latency"
    kernel = Kernel.IntraNodeLL

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        moe_k = case.config.moe_k
        return f"It routes only 8 slots of a token, and moe_k is {moe_k}." if moe_k > 8 else super().declines(case)


class MoriEpInternodeRouter(MoriRouter):
    """Several nodes: a token crosses to each once, by RDMA, and fans out there."""

    name = "mori_internode"
    kernel = Kernel.InterNodeV1

    @classmethod
    def declines(cls, case: LayerSpec) -> str | None:
        nodes, each = len(case.ranks_per_node), case.ranks_per_node[0]
        if nodes == 1:
            return "All ranks are on one node."
        if set(case.ranks_per_node) != {each} or each & (each - 1):
            return f"It needs the same power of two of consecutive ranks on each node, not {case.ranks_per_node}."
        if nodes > case.config.moe_k:
            # EpCombineAll keeps a pointer for each node in an array of moe_k, so warps would overwrite each other's.
            return f"MoRI combines over at most moe_k ({case.config.moe_k}) nodes, and there are {nodes}."
        return super().declines(case)
