"""Ranks that hold the same tokens, as a tensor-parallel host's do."""

from collections.abc import Callable
from math import gcd

import torch
from torch import Tensor

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tag import REFUSED, TAG_WORDS, Tag
from rtp_llm_mori.utils.intmath import cdiv, round_up

Gather = Callable[[Tensor], Tensor]  # each member's [n, H] -> all of them, [tp_size * n, H], bit for bit


class TpGroup:
    """Each member sends one slice of the tokens, so that no work is repeated, and all get every result.

    A slice of results begins with its tag: members may be out of step though neither has run a row of the other's.
    It has the step's number in place of the placement's, since slices of two steps are not of the same tokens.
    """

    def __init__(
        self, case: LayerSpec, coordinator: Coordinator, error_flags: ErrorFlags,
        gather: Gather | None, step_number: Tensor,
    ) -> None:  # fmt: skip
        size, device = case.config.tp_size, case.hardware.device
        self._coordinator, self._error_flags, self._step_number = coordinator, error_flags, step_number
        self._size, self._rank = size, coordinator.rank % size
        first = coordinator.rank - self._rank
        self._gather = gather or coordinator.connect(device, range(first, first + size)).all_gather
        hidden = case.config.hidden_size
        # Rows that hold a tag in any dtype, and after which the results still start at a multiple of 16 bytes.
        self._head = 8 // gcd(hidden, 8)
        self._by_dtype: dict[torch.dtype, tuple[Callable[..., None], Callable[..., None]]] = {}

    def prepare(self, case: LayerSpec) -> None:
        """For layers of this dtype."""
        dtype, device = case.dtype, case.hardware.device
        if device.type != "cuda":
            self._by_dtype[dtype] = self._stamp_on_cpu, self._join_on_cpu
        elif dtype not in self._by_dtype:
            from rtp_llm_mori.kernels.tag import JoinSlices, Stamp

            shape, mismatches = (self._head, case.config.hidden_size), self._error_flags.mismatches[TAG_WORDS:]
            self._by_dtype[dtype] = Stamp(dtype, device), JoinSlices(self._rank, *shape, mismatches, dtype, device)

    def share_out(self, run: Callable[[Rows, Tensor], bool], plan: Plan, tag: Tag, tokens: Rows) -> Tensor:
        """`run` fills its second argument, and returns False if the ranks have called the rounds off."""
        (count, hidden), (stamp, join) = tokens.x.shape, self._by_dtype[tokens.x.dtype]
        share, out = cdiv(count, self._size), tokens.x.new_empty(count, hidden)
        mine = Rows(*(part[self._rank * share :][:share] for part in (tokens.x, tokens.weights, tokens.ids)))
        # Sized by the plan, which a member that refused its input has too. Even rows keep every tag aligned.
        sent = out.new_empty(round_up(self._head + plan.tokens_per_rank, 2), hidden)
        if not run(mine, sent[self._head :][: len(mine.x)]) or not plan.rounds:
            return out.fill_(torch.nan)
        stamp(sent, tag._replace(placement_version=self._step_number))
        with self._coordinator.translate_errors("gathering a tensor-parallel group's results"):
            slices = self._gather(sent).contiguous().unflatten(0, (self._size, -1))
        if count:
            join(slices, share, out)
        return out

    def _stamp_on_cpu(self, sent: Tensor, tag: Tag) -> None:
        sent.view(-1).view(torch.int32)[:TAG_WORDS] = tag.words()

    def _join_on_cpu(self, slices: Tensor, share: int, out: Tensor) -> None:
        tags = slices.flatten(1).view(torch.int32)[:, :TAG_WORDS]
        foreign = (tags != tags[self._rank]).any(1)
        self._error_flags.compare(tags[self._rank], tags[tags[:, -1] != REFUSED], TAG_WORDS)
        rows = slices[:, self._head :][:, :share].masked_fill(foreign[:, None, None], torch.nan)
        out.copy_(rows.flatten(0, 1)[: len(out)])
