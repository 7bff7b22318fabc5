"""One step for each of SGLang's forward passes.

SGLang settles how many tokens the experts get well inside a pass, as it pads, gathers or scatters them. So the
first layer opens the step, and the pass closes it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from rtp_llm_mori.hosts.common.experts import Batch, Experts, Factories
from rtp_llm_mori.hosts.common.ranks import Ranks
from rtp_llm_mori.utils.intmath import cdiv


class Stepper:
    def __init__(self, factories: Factories) -> None:
        self._factories = factories
        self._pass: ExitStack | None = None

    @contextmanager
    def forward_pass(self, is_draft: bool) -> Iterator[None]:
        with ExitStack() as self._pass:
            try:
                yield
                # A replay has called no layer. This step follows it on the device, so it finds its stalls and errors.
                # Not all ranks need run a draft.
                if not self._factories.in_step and not is_draft:
                    self._pass.enter_context(self._factories.step(lambda ranks: Batch([1] * ranks.size)))
            finally:
                self._pass = None

    @torch.compiler.disable
    def run(self, experts: Experts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        with ExitStack() as call:
            if not self._factories.in_step:
                # Outside a pass SGLang warms up or captures, and a step for each layer costs a replay nothing.
                is_warmup = self._pass is None or (x.is_cuda and torch.cuda.is_current_stream_capturing())
                step = self._factories.step(lambda ranks: Batch(_counts(ranks, len(x))), warmup=is_warmup)
                (self._pass or call).enter_context(step)
            return experts(x, weights, ids)


def _counts(ranks: Ranks, tokens: int) -> list[int]:
    """With data-parallel attention, each group deals its tokens out evenly. Otherwise all ranks hold as many."""
    parallel = get_parallel()
    if ranks.copies == ranks.size or not parallel.attn_dp_enabled:
        return [tokens] * ranks.size
    slices = parallel.attn_tp_size
    return [cdiv(count, slices) for count in get_dp_global_num_tokens() for _ in range(slices)]
