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
from rtp_llm_mori.routers.mori.expert_ids import id_remaps
from rtp_llm_mori.routers.mori.heap import HEAP
from rtp_llm_mori.routers.mori.launch_config import LaunchConfig, MoriTables
from rtp_llm_mori.routers.mori.library import why_unusable
from rtp_llm_mori.routers.mori.timeouts import call_mori
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tunable import Knobs

_ARCHS = ("gfx942", "gfx950")
_MOST_PER_NODE = 8


class _Round(NamedTuple):
    """What rounds of one size share. Slicing five buffers anew would take longer than launching a kernel."""

    dispatch: dict[str, int]  # MoRI's keywords
    combine: dict[str, int]
    rows: Rows
    results: Tensor
    combine_input: Tensor  # the results as combine takes them: the same memory, unless they must be widened
    overflow_nans: Tensor  # for every row of MoRI's buffer: 0, or NaN where the executor does not see it


@dataclass
class MoriHandle(Handle):
    ids: Tensor  # as sent, which is what combine takes
    round: _Round


class MoriRouter(Router):
    """A round is one launch that prepares the ids, MoRI's dispatch and combine, and one copy out of its buffer."""

    kernel: ClassVar[Kernel]
    asked_for_by = "use_mori_ep"
    can_stall = True
    checks_tags = True

    def __init__(
        self, case: LayerSpec, coordinator: Coordinator, error_flags: ErrorFlags, wire: Quantization | None
    ) -> None:
        super().__init__(case, coordinator, error_flags, wire)
        self.buffers = buffers = Buffers(case, self.kernel, wire)
        self._dispatch_dtype, self._widens = buffers.dispatch_dtype, buffers.combine_dtype != case.dtype
        self._rounds: dict[int, _Round] = {}
        self._private: dict[torch.dtype, Tensor] = {}
        with coordinator.all_or_none("preparing a MoRI router"):
            self._tables = MoriTables(buffers) if MoriTables.asked_for() else None
            self._to_mori, self._from_mori = id_remaps(case, error_flags)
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
        planned = self._rounds.get(size) or self._plan_round(size)
        ids, weights = self._to_mori(tokens.ids, tokens.weights)
        x = tokens.x if tokens.x.dtype == self._dispatch_dtype else tokens.x.view(self._dispatch_dtype)
        self._op.dispatch(x, weights, tokens.scale, ids, **planned.dispatch)
        rows = planned.rows
        if self._from_mori:
            rows = rows._replace(ids=self._from_mori(rows.ids, rows.weights)[0])
        return MoriHandle(rows, planned.results, out, ids, planned)

    def combine(self, handle: MoriHandle) -> None:  # type: ignore[override]
        combine_input = handle.round.combine_input
        if self._widens:
            combine_input.copy_(handle.results)
        # Combine sums its `weights` beside the results, so a token learns if a row of it lay past a peer's bound.
        sums, _ = self._op.combine(combine_input, handle.round.overflow_nans, handle.ids, **handle.round.combine)
        if tokens := handle.out.shape[0]:
            torch.add(sums[:tokens], self._summed_nans[:tokens], out=handle.out)

    def close(self) -> None:
        self._rounds.clear()
        self._private.clear()
        del self._arrivals, self._registered, self._overflow_nans, self._summed_nans
        HEAP.release(self.coordinator, self.case.hardware.device)

    def _first_round(self) -> None:
        """An empty one, which loads the kernels outside any graph capture and shows where MoRI's buffers are."""
        buffers, device, moe_k = self.buffers, self.case.hardware.device, self.case.config.moe_k
        is_mxfp4 = buffers.wire is Quantization.MXFP4
        x = torch.empty(0, buffers.width, dtype=self._dispatch_dtype, device=device)
        weights, ids = (x.new_empty(0, moe_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
        scale = x.new_empty(0, buffers.scales[0], dtype=torch.uint8 if is_mxfp4 else torch.float32)
        sending = self.settings(1)["dispatch"].keywords()
        x, weights, scale, arrived_ids, count = self._op.dispatch(x, weights, scale, ids, **sending)
        dtype = torch.uint8 if is_mxfp4 else self._dispatch_dtype if buffers.wire else self.case.dtype
        self._arrivals = Rows(x.view(dtype), weights, arrived_ids, scale, count)
        self._registered = self._op.get_registered_combine_input_buffer(buffers.combine_dtype)
        self._overflow_nans = torch.cat([torch.zeros_like(weights), torch.full_like(weights, torch.nan)])
        planned = self._plan_round(1)
        _, summed = self._op.combine(planned.combine_input, planned.overflow_nans, ids, **planned.combine)
        self._summed_nans = summed.view(buffers.combine_dtype)[:, -1:]  # a float32's upper half is its bfloat16
        synchronize(device)

    def _plan_round(self, size: int) -> _Round:
        """Executors size their work by the rows that they see, so show no more than can arrive."""
        bound, (x, weights, ids, scale, count) = self.coordinator.size * size, self._arrivals
        rows = Rows(x[:bound], weights[:bound], ids[:bound], None if scale is None else scale[:bound], count)
        dispatch, combine = (self.settings(size)[phase] for phase in launch_config.PHASES)
        combine_input = self._registered if combine.zero_copy else self._private_rows(self.buffers.combine_dtype)
        results = self._private_rows(self.case.dtype) if self._widens else combine_input
        combining = combine.keywords() | {"use_external_inp_buf": int(not combine.zero_copy)}
        overflow_nans = self._overflow_nans[len(x) - len(rows.x) :][: len(x)]
        planned = _Round(dispatch.keywords(), combining, rows, results[:bound], combine_input[:bound], overflow_nans)
        return self._rounds.setdefault(size, planned)

    def _private_rows(self, dtype: torch.dtype) -> Tensor:
        """As long as MoRI's own buffer, because combine reads as many rows as arrived, whatever the plan said."""
        if dtype not in self._private:
            with torch.inference_mode(False):
                self._private[dtype] = torch.empty_like(self._registered, dtype=dtype)
        return self._private[dtype]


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
