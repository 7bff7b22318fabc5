"""How a gate turns a token's logits into experts and weights."""

import math
from typing import NamedTuple

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
_MOST_EXPERTS, _MOST_CHOSEN = 8192, 128


class GateRule(NamedTuple):
    """`TopK`'s settings, which it explains. All are plain scalars, so that an operator can take them."""

    expert_num: int
    moe_k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: int
    kept_groups: int
    group_best: int

    def refusal(self) -> str | None:
        """Why no gate can have these settings, if none can."""
        for name, most in (("expert_num", _MOST_EXPERTS), ("groups", self.expert_num), ("kept_groups", self.groups)):
            if not _is_within(value := getattr(self, name), most):
                return f"{name} is {value!r}; pass an int from 1 to {most}"
        size, spare = divmod(self.expert_num, self.groups)
        if spare:
            return f"groups is {self.groups}; it must divide expert_num, {self.expert_num}"
        for name, most in (("moe_k", min(self.kept_groups * size, _MOST_CHOSEN)), ("group_best", min(size, 2))):
            if not _is_within(value := getattr(self, name), most):
                return f"{name} is {value!r}; with these experts and groups, pass an int from 1 to {most}"
        if self.scoring not in SCORINGS:
            return f"scoring is {self.scoring!r}; choose one of {', '.join(SCORINGS)}"
        if not isinstance(self.renormalize, bool):
            return f"renormalize is {self.renormalize!r}; pass True or False"
        if not isinstance(self.scale, int | float) or not math.isfinite(self.scale):
            return f"scale is {self.scale!r}; pass a finite number"
        return None


def _is_within(value: object, most: int) -> bool:
    return isinstance(value, int) and 1 <= value <= most
