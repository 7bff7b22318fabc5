"""The module that a host calls."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from rtp_llm_mori.comm.step import Steps
from rtp_llm_mori.config import SHAPE_FIELDS, MoeConfig
from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.layer.chunks import run_chunks
from rtp_llm_mori.layer.fake_balance import FakeBalanceExpert
from rtp_llm_mori.layer.tensor_parallel import TpGroup
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import ID_DTYPES, Rows
from rtp_llm_mori.spec.tag import REFUSED, Tag
from rtp_llm_mori.strategy.select import Strategy


class InputCheck:
    """Runs on every call, so it holds what it compares with and reads nothing back from a GPU."""

    def __init__(self, case: LayerSpec) -> None:
        config = case.config
        self._device, self._expert_num = case.hardware.device, config.expert_num
        self._wanted = (
            ("hidden_states", config.hidden_size, (case.dtype,)),
            ("topk_weights", config.moe_k, (torch.float32, torch.bfloat16, torch.float16)),
            ("topk_ids", config.moe_k, ID_DTYPES),
        )

    def refusal(self, hidden_states: Any, topk_weights: Any, topk_ids: Any) -> ValueError | None:
        """Returned and not raised, because the other ranks must be told or kept moving first."""
        for (name, width, dtypes), given in zip(self._wanted, (hidden_states, topk_weights, topk_ids), strict=True):
            if not isinstance(given, Tensor):
                return ValueError(f"{name} is a {type(given).__name__}; pass a torch.Tensor")
            shape = given.shape
            if len(shape) != 2 or shape[1] != width or shape[0] != hidden_states.shape[0]:
                tokens = "tokens" if given is hidden_states else hidden_states.shape[0]
                return ValueError(f"{name} has shape {list(shape)}; it must be [{tokens}, {width}]")
            if given.dtype not in dtypes:
                return ValueError(f"{name} is {given.dtype}; this layer takes {' or '.join(map(str, dtypes))}")
            if given.device != self._device:
                return ValueError(f"{name} is on {given.device}; move it to {self._device}, where the experts are")
        if topk_ids.is_cpu and topk_ids.numel() and (largest := int(topk_ids.max())) >= self._expert_num:
            return ValueError(
                f"topk_ids holds {largest}; ids must be below expert_num ({self._expert_num}), "
                "or negative for an empty slot"
            )
        return None


class FusedMoe(nn.Module):
    """One layer's routed experts, over all ranks. `FusedMoeFactory.create` builds it."""

    def __init__(
        self, index: int, strategy: Strategy, router: Router, executor: Executor, steps: Steps, tp: TpGroup | None
    ) -> None:
        super().__init__()
        self.index, self.strategy, self.router, self.executor = index, strategy, router, executor
        self.case = case = executor.case
        self._steps, self._tp, self._inputs = steps, tp, InputCheck(case)
        config, placement, device = case.config, case.placement, case.hardware.device
        self._tp_size, self._roll_call, self._out_dtype = config.tp_size, router.roll_call, case.out_dtype
        with torch.inference_mode(False):  # it goes into every round's tag, and changes in place when experts move
            self.placement_version = torch.zeros(1, dtype=torch.int32, device=device)
        self._gpu = device.index if device.type == "cuda" else -1
        self.fake_balance = None
        if config.fake_balance_expert:
            holders = placement.ep_size if config.partial_sums else config.tp_size  # of the same tokens
            dp_rank, dp_size = placement.rank // holders, placement.ep_size // holders
            balance = FakeBalanceExpert(config.expert_num, config.moe_k, dp_rank, dp_size, placement.ep_size)
            self.fake_balance = balance.to(device)
        self._key = _new_key(config, index)
        _layers[self._key] = self

    def forward(self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """[T, H], [T, K], [T, K] -> [T, H]: each token's weighted sum over its experts."""
        if torch.compiler.is_compiling():
            return _fused_moe(hidden_states, topk_weights, topk_ids, self._key, self._out_dtype)
        refusal = self._inputs.refusal(hidden_states, topk_weights, topk_ids)
        if not refusal and torch.is_grad_enabled() and (hidden_states.requires_grad or topk_weights.requires_grad):
            # The operator has no backward, so training fails instead of losing these gradients.
            return _fused_moe(hidden_states, topk_weights, topk_ids, self._key, self._out_dtype)
        steps = self._steps
        with steps.one_thread:
            if steps.plan is not None:
                return self._in_step(steps.plan, hidden_states, topk_weights, topk_ids, refusal)
            plan = steps.agree(f"layer {self.index}", 0 if refusal else hidden_states.shape[0], refusal)
            with steps.running(plan):
                return self._in_step(plan, hidden_states, topk_weights, topk_ids, None)

    def idle(self) -> None:
        """Serve the other ranks' tokens without sending any."""
        self(*self._no_tokens())

    def warmup(self) -> None:
        """Compile every kernel that any batch could need. It involves no other rank."""
        self._steps.check_open()
        with self._steps.one_thread, torch.cuda.device(self._gpu):
            if self.strategy.wire:
                self.strategy.wire.warmup()
            if self.case.placement.local:
                self.executor.warmup()

    def extra_repr(self) -> str:
        local = self.case.placement.local
        return f"{self.strategy}, {self.case.format.name} experts {local.start} to {local.stop - 1}"

    def _in_step(self, plan: Plan, x: Tensor, weights: Tensor, ids: Tensor, refusal: ValueError | None) -> Tensor:
        if not refusal and x.shape[0] > (room := plan.tokens_per_rank * self._tp_size):
            refusal = ValueError(f"hidden_states has {len(x)} tokens and the step has room for {room}; open it for all")
        self._steps.enter_layer(self.index, refusal)
        try:
            with torch.cuda.device(self._gpu):
                out = self._compute(plan, bool(refusal), *(self._no_tokens() if refusal else (x, weights, ids)))
        except BaseException as error:
            self._steps.fail_round(error)
            raise
        return torch.full_like(x, torch.nan) if refusal and isinstance(x, Tensor) and x.is_floating_point() else out

    def _compute(self, plan: Plan, refused: bool, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self.fake_balance is not None:
            ids, weights = torch.empty_like(ids), torch.empty_like(weights)
            self.fake_balance(ids, weights)
        if weights.dtype != torch.float32 and weights.dtype != x.dtype:
            weights = weights.float()
        tag = Tag(self.index, plan.tokens_per_rank, self.placement_version)
        run = partial(run_chunks, self.router, self._roll_call, self.executor, self.strategy.wire, plan, tag)
        if self._tp is not None:
            held = REFUSED if refused else x.shape[0]
            return self._tp.share_out(run, plan, tag._replace(held=held), Rows(x, weights, ids))
        out = torch.empty_like(x, dtype=self._out_dtype, memory_format=torch.contiguous_format)
        run(Rows(x, weights, ids), out)
        return out

    def _no_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        config = self.case.config
        x = torch.empty(0, config.hidden_size, dtype=self.case.dtype, device=self.case.hardware.device)
        return x, x.new_empty(0, config.moe_k), x.new_empty(0, config.moe_k, dtype=torch.int32)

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


# An operator's arguments cannot be Python objects, so it finds its layer by key.
_layers: WeakValueDictionary[str, FusedMoe] = WeakValueDictionary()
_built: Counter[str] = Counter()


def _new_key(config: MoeConfig, index: int) -> str:
    """The same in every process that builds the same models, since compiled graphs are cached on disk.

    Models of one shape differ by the order they were built in. No key is used twice, so a graph that
    outlives its layer fails and does not run another's.
    """
    name = f"{'x'.join(str(getattr(config, field)) for field in SHAPE_FIELDS)} layer {index}"
    _built[name] += 1
    return f"{name} of model {_built[name]}"


@torch.library.custom_op("rtp_llm_mori::fused_moe", mutates_args=())
def _fused_moe(hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return _layers[key].forward(hidden_states.detach(), topk_weights.detach(), topk_ids)


@_fused_moe.register_fake
def _(hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, key: str, dtype: torch.dtype) -> Tensor:
    return hidden_states.new_empty(hidden_states.shape, dtype=dtype)
