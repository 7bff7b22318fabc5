"""`TopK`: the gate after its logits."""

from itertools import product

import torch
from torch import Tensor, nn

from rtp_llm_mori.layer.gate_recognition import Gate, best_fit, sample_of
from rtp_llm_mori.layer.plain_gate import plain_gate
from rtp_llm_mori.spec.gate_rule import SCORINGS, GateRule
from rtp_llm_mori.spec.id_map import IdMap

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_NO_MAP = (None, None, None, 0)


class TopK(nn.Module):
    """Chooses each token's `moe_k` experts and weighs them, in float32.

    Scores are the `scoring` of the logits. Experts are chosen by score plus `bias`, from the `kept_groups` of
    `groups` runs of experts whose `group_best` largest add up to most: by default 2 with a bias, and else 1.
    Weights are the chosen scores, divided by their sum if `renormalize`, times `scale`.
    """

    bias: Tensor | None

    def __init__(
        self, expert_num: int, moe_k: int, *, scoring: str = "softmax", renormalize: bool = False, scale: float = 1.0,
        bias: Tensor | None = None, groups: int = 1, kept_groups: int | None = None, group_best: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        kept = groups if kept_groups is None else kept_groups
        best = (1 if bias is None or groups == expert_num else 2) if group_best is None else group_best
        rule = GateRule(expert_num, moe_k, scoring, renormalize, scale, groups, kept, best)
        if refusal := rule.refusal():
            raise ValueError(refusal)
        if bias is not None and not _is_floats(bias, expert_num):
            raise ValueError(f"bias is {_described(bias)}; pass contiguous floats of shape [{expert_num}], or None")
        rule = rule._replace(scale=float(scale))
        self.rule = rule._replace(groups=1, kept_groups=1, group_best=1) if kept == groups else rule
        # The host's own memory, so that what it loads there later counts.
        self.register_buffer("bias", None if bias is None else bias.detach(), persistent=False)

    @classmethod
    def recognize(
        cls, gate: Gate, width: int, dtype: torch.dtype, device: torch.device | str, *,
        bias: Tensor | None = None, groups: int | None = 1, kept_groups: int | None = 1, scale: float | None = 1.0,
    ) -> "TopK | None":  # fmt: skip
        """The `TopK` that does what `gate` does on random `[T, width]` inputs, or None if there is none.

        `gate` returns its logits, weights and ids. The keywords are what the model's config says; the gate need not
        use them, and the result has only those that it does.
        """
        if (sample := sample_of(gate, width, dtype, device)) is None:
            return None
        experts, moe_k = sample.logits.shape[1], sample.ids.shape[1]
        groupings = dict.fromkeys([*((groups or 1, kept_groups or 1, best) for best in (2, 1)), (1, 1, 1)])
        weighings = product(SCORINGS, (True, False), dict.fromkeys([scale or 1.0, 1.0]))
        rules = (GateRule(experts, moe_k, *weighing, *grouping) for weighing, grouping in product(weighings, groupings))
        if not (fit := best_fit(sample, rules, bias if _is_floats(bias, experts) else None)):
            return None
        return cls(**fit[0]._asdict(), bias=fit[1])

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[T, expert_num] -> float32 weights and int32 ids, each [T, moe_k], the best first."""
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and getattr(logits, "requires_grad", False)):
            # The operator has no backward, so training fails instead of losing this gradient.
            return _topk(logits, self.bias, *self.rule)
        return route(self.rule, self._buffers["bias"], logits)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.rule._asdict().items())

    def _apply(self, fn, recurse=True):  # type: ignore[no-untyped-def]
        """`half` and the like would round the bias, and so change which experts are chosen. It only moves."""
        if self.bias is not None:
            self.bias = self.bias.to(fn(self.bias).device)
        return self


def logits_refusal(rule: GateRule, bias: Tensor | None, logits: object) -> ValueError | None:
    if not isinstance(logits, Tensor) or logits.shape[1:] != (rule.expert_num,) or logits.dtype not in _FLOATS:
        return ValueError(f"logits is {_described(logits)}; pass floats of shape [tokens, {rule.expert_num}]")
    if bias is not None and bias.device != logits.device:
        return ValueError(f"logits is on {logits.device} and TopK's bias on {bias.device}; move one of them")
    return None


def route(
    rule: GateRule, bias: Tensor | None, logits: Tensor,
    id_map: IdMap | None = None, shared_slots: Tensor | None = None, shared_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`TopK`'s weights and ids. With `id_map` the ids are counted, and become slots.

    With `shared_slots` there is one more column, in which row t has entry t of those, in a cycle, and its entry of
    the contiguous `shared_weights`, or else 1.
    """
    if refusal := logits_refusal(rule, bias, logits):
        raise refusal
    return (_fused if logits.is_cuda else _plain)(rule, bias, logits, id_map, shared_slots, shared_weights)


def _fused(
    rule: GateRule, bias: Tensor | None, logits: Tensor,
    id_map: IdMap | None, shared_slots: Tensor | None, shared_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from rtp_llm_mori.kernels.topk import launch_for

    tokens, sharers = logits.shape[0], 0 if shared_slots is None else shared_slots.shape[0]
    shape = (tokens, rule.moe_k + (sharers > 0))
    weights, ids = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
    if tokens:
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        dtypes = logits.dtype, getattr(bias, "dtype", None), getattr(shared_weights, "dtype", None)
        launch = launch_for(rule, logits.device, dtypes, id_map is None, sharers == 0)
        arguments = (logits, logits.stride(0), bias, weights, ids, *(id_map or _NO_MAP))
        with torch.cuda.device(logits.get_device()):
            launch((tokens, 1, 1), *arguments, shared_slots, sharers, shared_weights)
    return weights, ids


def _plain(
    rule: GateRule, bias: Tensor | None, logits: Tensor,
    id_map: IdMap | None, shared_slots: Tensor | None, shared_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    weights, ids = plain_gate(rule, logits, bias)
    if id_map:
        ids = id_map.apply_on_cpu(ids)
    if shared_slots is None:
        return weights, ids
    rows = torch.arange(len(ids), device=ids.device)
    last = weights.new_ones(len(ids)) if shared_weights is None else shared_weights.float()
    return torch.column_stack([weights, last]), torch.column_stack([ids, shared_slots[rows % len(shared_slots)]])


def _is_floats(given: object, length: int) -> bool:
    return isinstance(given, Tensor) and given.shape == (length,) and given.dtype in _FLOATS and given.is_contiguous()


def _described(given: object) -> str:
    return f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else f"a {type(given).__name__}"


@torch.library.custom_op("rtp_llm_mori::topk", mutates_args=())
def _topk(
    logits: Tensor, bias: Tensor | None, expert_num: int, moe_k: int, scoring: str, renormalize: bool, scale: float,
    groups: int, kept_groups: int, group_best: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rule = GateRule(expert_num, moe_k, scoring, renormalize, scale, groups, kept_groups, group_best)
    weights, ids = route(rule, bias, logits.detach())
    return weights.contiguous(), ids.contiguous()


@_topk.register_fake
def _(logits: Tensor, bias: Tensor | None, expert_num: int, moe_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], moe_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
