"""The module that a host calls."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from torch.autograd import profiler

from rtp_llm_mori.comm.step import Steps
from rtp_llm_mori.config import is_balanced
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.layer.chunks import run_chunks
from rtp_llm_mori.layer.expert_map import ExpertMap
from rtp_llm_mori.layer.fake_balance import FakeBalanceExpert
from rtp_llm_mori.layer.input_check import InputCheck
from rtp_llm_mori.layer.operators import fused_moe, gated_moe, register, wants_gradients
from rtp_llm_mori.layer.tensor_parallel import TpGroup
from rtp_llm_mori.layer.topk import TopK, route
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.routers.local import LocalRouter
from rtp_llm_mori.spec.gate_rule import GateRule
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tag import REFUSED, Tag
from rtp_llm_mori.strategy.select import Strategy
from rtp_llm_mori.utils.intmath import cdiv


class FusedMoe(nn.Module):
    """One layer's routed experts, over all ranks. `FusedMoeFactory.create` builds it."""

    def __init__(
        self, index: int, number: int, strategy: Strategy, router: Router, executor: Executor,
        expert_map: ExpertMap, steps: Steps, tp: TpGroup | None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.index, self.number = index, number  # among the factory's layers, and in the model
        self.strategy, self.router, self.executor, self.expert_map = strategy, router, executor, expert_map
        self.case = case = executor.case
        expert_num, moe_k = len(expert_map.counts), expert_map.moe_k  # with no spare or shared slot
        self._steps, self._tp, self._inputs = steps, tp, InputCheck(case, expert_num, moe_k)
        config, placement, device = case.config, case.placement, case.hardware.device
        self._tp_size, self._roll_call, self._out_dtype = config.tp_size, router.roll_call, case.out_dtype
        self._weight_on_input = config.weight_on_input
        self._gpu = device.index if device.type == "cuda" else -1
        self.fake_balance = None
        if config.fake_balance_expert:
            holders = placement.ep_size if config.partial_sums else config.tp_size  # of the same tokens
            dp_rank, dp_size = placement.rank // holders, placement.ep_size // holders
            balance = FakeBalanceExpert(expert_num, moe_k, dp_rank, dp_size, placement.ep_size)
            self.fake_balance = balance.to(device)
        sends_as_given = not (tp or config.fake_balance_expert or config.weight_on_input)
        self._fuses_gate = sends_as_given and not expert_map.is_skipped
        # With nothing to map, send or convert, a round is one call of the executor, and eager hosts feel the rest.
        converts = strategy.wire or not (executor.writes_float32 or case.out_dtype == case.dtype)
        self._is_direct = sends_as_given and expert_map.is_skipped and not converts
        self._router_maps = router.maps_ids and expert_map.shared_slots is None
        self._key = register(self, config, index)

    def forward(
        self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_weights: Tensor | None = None
    ) -> Tensor:
        """[T, H], [T, K], [T, K] -> [T, H]: each token's weighted sum over its experts.

        A shared expert's weight is 1, or each token's in `shared_weights`, [T] or [T, 1].
        """
        inputs = hidden_states, topk_weights, topk_ids, shared_weights
        if torch.compiler.is_compiling():
            return fused_moe(*inputs, self._key, self._out_dtype)
        refusal = self._inputs.refusal(*inputs)
        if not refusal and wants_gradients(*inputs):
            return fused_moe(*inputs, self._key, self._out_dtype)
        return self._call(refusal, self._compute, *inputs)

    def from_logits(
        self, hidden_states: Tensor, logits: Tensor, topk: TopK, shared_weights: Tensor | None = None
    ) -> Tensor:
        """`self(hidden_states, *topk(logits), shared_weights)`, with all the routing in the gate's one launch."""
        inputs = hidden_states, logits, topk.bias, shared_weights
        if torch.compiler.is_compiling():
            return gated_moe(*inputs, self._key, self._out_dtype, *topk.rule)
        return self._from_logits(topk.rule, *inputs)

    def idle(self) -> None:
        """Serve the other ranks' tokens without sending any."""
        self(*self._no_tokens())

    def warmup(self, topk: TopK | None = None) -> None:
        """Compile every kernel that any batch could need, from logits too if given a gate. No other rank takes part."""
        self._steps.check_open()
        with self._steps.one_thread, torch.cuda.device(self._gpu), self.expert_map.real_rows.none():
            if topk is not None:
                self._warm_up_gate(topk)
            if self.strategy.wire:
                self.strategy.wire.warmup()
            if self.case.placement.local:
                self.executor.warmup()

    def kernels_key(self) -> object:
        """Equal for layers that compile the same kernels. Another package's executor may prepare each layer apart."""
        executor, case = self.executor, self.case
        if not type(executor).__module__.startswith("rtp_llm_mori."):
            return self.index
        buffers = tuple((name, part.dtype, part.shape) for name, part in executor.named_buffers())
        kind = (repr(case.config), case.format, case.dtype, case.placement, self.expert_map.is_skipped)
        return str(self.strategy), kind, buffers, repr(executor.pins)

    def extra_repr(self) -> str:
        local, kind = self.case.placement.local, "slots" if is_balanced(self.case.config) else "experts"
        return f"{self.strategy}, {self.case.format.name} {kind} {local.start} to {local.stop - 1}"

    def _warm_up_gate(self, topk: TopK) -> None:
        expert_map, x = self.expert_map, self._no_tokens()[0]
        if refusal := self._inputs.logits_refusal(topk.rule, x, x.new_empty(0, topk.rule.expert_num), topk.bias):
            raise refusal
        floats = [x.new_zeros(1, topk.rule.expert_num, dtype=dtype) for dtype in {torch.float32, x.dtype}]
        id_map, shared_slots = (expert_map.id_map, expert_map.shared_slots) if self._fuses_gate else (None, None)
        shared = [] if shared_slots is None else [row[:, 0] for row in floats]
        for logits, shared_weights in product(floats, [None, *shared]):
            route(topk.rule, topk.bias, logits, id_map, shared_slots, shared_weights)

    def _from_logits(self, rule: GateRule, x: Tensor, logits: Tensor, *more: Tensor | None) -> Tensor:
        refusal = self._inputs.logits_refusal(rule, x, logits, *more)
        if not refusal and wants_gradients(x, logits, *more):
            return gated_moe(x, logits, *more, self._key, self._out_dtype, *rule)
        return self._call(refusal, self._compute_from_logits, x, rule, logits, *more)

    def _call(self, refusal: ValueError | None, compute: Callable[..., Tensor], x: Tensor, *routes: object) -> Tensor:
        """In the open step, or else in one of its own."""
        steps = self._steps
        with steps.one_thread:
            if steps.plan is not None:
                return self._in_step(steps.plan, refusal, compute, x, *routes)
            plan = steps.agree(f"layer {self.index}", 0 if refusal else x.shape[0], refusal)
            with steps.running(plan):
                self.expert_map.real_rows.set(None)
                return self._in_step(plan, None, compute, x, *routes)

    def _in_step(
        self, plan: Plan, refusal: ValueError | None, compute: Callable[..., Tensor], x: Tensor, *routes: object
    ) -> Tensor:
        if not refusal and x.shape[0] > (room := plan.tokens_per_rank * self._tp_size):
            refusal = ValueError(f"hidden_states has {len(x)} tokens and the step has room for {room}; open it for all")
        self._steps.enter_layer(self.index, refusal)
        try:
            with torch.cuda.device(self._gpu):
                out = self._compute(plan, *self._no_tokens(), refused=True) if refusal else compute(plan, x, *routes)
        except BaseException as error:
            self._steps.fail_round(error)
            raise
        return torch.full_like(x, torch.nan) if refusal and isinstance(x, Tensor) and x.is_floating_point() else out

    def _compute_from_logits(
        self, plan: Plan, x: Tensor, rule: GateRule, logits: Tensor, bias: Tensor | None, shared_weights: Tensor | None
    ) -> Tensor:
        if not self._fuses_gate:
            return self._compute(plan, x, *route(rule, bias, logits), shared_weights)
        if shared_weights is not None:
            shared_weights = shared_weights.flatten().contiguous()
        expert_map = self.expert_map
        id_map = expert_map.id_map_for(plan)
        weights, slots = route(rule, bias, logits, id_map, expert_map.shared_slots, shared_weights)
        expert_map.spread(plan, id_map, slots)
        out = torch.empty_like(x, dtype=self._out_dtype, memory_format=torch.contiguous_format)
        self._rounds(plan, self._tag(plan), Rows(x, weights, slots), out)
        return out

    def _compute(
        self, plan: Plan, x: Tensor, weights: Tensor, ids: Tensor, shared_weights: Tensor | None = None,
        refused: bool = False,
    ) -> Tensor:  # fmt: skip
        is_timed = profiler._is_profiler_enabled or type(self.router) is not LocalRouter  # `bench` wraps the router
        if self._is_direct and plan.rounds == 1 and x.shape[0] and not is_timed:
            rows = Rows(x.contiguous(), _usable(weights, x.dtype).contiguous(), ids.contiguous())
            out = torch.empty_like(rows.x, dtype=self._out_dtype)
            self.executor.run(rows, out, cdiv(plan.expected_rows * ids.shape[1], self.case.placement.ep_size))
            return out
        if self.fake_balance is not None:
            ids, weights = torch.empty_like(ids), torch.empty_like(weights)
            self.fake_balance(ids, weights)
        weights = _usable(weights, x.dtype)
        if shared_weights is not None:
            shared_weights = _usable(shared_weights, x.dtype).flatten()
        if not self._weight_on_input:
            return self._sum(plan, refused, Rows(x, weights, ids), shared_weights)
        # A token's experts each get another input, so each column of the routes is a call of its own.
        ones, columns = torch.ones_like(weights), torch.arange(ids.shape[1], device=ids.device)
        total = torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
        for column in range(ids.shape[1]):
            scaled = (x * weights[:, column, None]).to(x.dtype)
            total += self._sum(plan, refused, Rows(scaled, ones, ids.where(columns == column, -1)), None)
        return total.to(self._out_dtype)

    def _sum(self, plan: Plan, refused: bool, tokens: Rows, shared_weights: Tensor | None) -> Tensor:
        tag, count = self._tag(plan), tokens.x.shape[0]
        if self._tp is not None:
            first_row = self.case.placement.rank % self._tp_size * cdiv(count, self._tp_size)
            run = partial(self._run, plan, tag, first_row, shared_weights)
            return self._tp.share_out(run, plan, tag._replace(held=REFUSED if refused else count), tokens)
        out = torch.empty_like(tokens.x, dtype=self._out_dtype, memory_format=torch.contiguous_format)
        self._run(plan, tag, 0, shared_weights, tokens, out)
        return out

    def _run(
        self, plan: Plan, tag: Tag, first_row: int, shared_weights: Tensor | None, tokens: Rows, out: Tensor
    ) -> bool:
        """The rounds of the rows that this rank sends, which begin at `first_row` of the batch."""
        expert_map = self.expert_map
        if plan.rounds <= 1:  # where another launch can do the map's work
            if expert_map.is_skipped:
                return self._rounds(plan, tag, tokens, out)
            if self._router_maps and not expert_map.splits(plan):
                return self._rounds(plan, tag._replace(id_map=expert_map.id_map_for(plan, first_row)), tokens, out)
        if shared_weights is not None:
            shared_weights = shared_weights[first_row:][: tokens.x.shape[0]]
        tokens = Rows(tokens.x, *expert_map(plan, tokens.weights, tokens.ids, shared_weights, first_row))
        # An executor that counts sees one chunk at a time, and so could not tell which rows are padding.
        with expert_map.real_rows.none() if expert_map.is_skipped else nullcontext():
            return self._rounds(plan, tag, tokens, out)

    def _rounds(self, plan: Plan, tag: Tag, tokens: Rows, out: Tensor) -> bool:
        return run_chunks(self.router, self._roll_call, self.executor, self.strategy.wire, plan, tag, tokens, out)

    def _tag(self, plan: Plan) -> Tag:
        return Tag(self.index, plan.tokens_per_rank, self.expert_map.version)

    def _no_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        config, moe_k = self.case.config, self.expert_map.moe_k
        x = torch.empty(0, config.hidden_size, dtype=self.case.dtype, device=self.case.hardware.device)
        return x, x.new_empty(0, moe_k), x.new_empty(0, moe_k, dtype=torch.int32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedMoe":
        """`to`, `half` and the like would corrupt packed weights, so only those that change nothing pass."""
        tokens = self._no_tokens()[0]
        moved = fn(tokens)
        if (moved.device, moved.dtype) != (tokens.device, tokens.dtype):
            raise RuntimeError(
                f"experts built for {tokens.dtype} on {tokens.device} cannot become {moved.dtype} on "
                f"{moved.device}; choose the dtype and device when loading them"
            )
        return self


def _usable(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Kernels take float32, and the activations' dtype."""
    return weights if weights.dtype == dtype else weights.float()
