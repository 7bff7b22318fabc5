"""A step: one plan that all ranks share for a run of layer calls, and the errors found during it."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from numbers import Integral
from typing import TypeGuard

import torch
from torch import Tensor

from rtp_llm_mori.comm.communicator import is_capturing
from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.one_thread import OneThread
from rtp_llm_mori.comm.watchdog import Watchdog
from rtp_llm_mori.config import MoeConfig
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.plan import Plan, make_plan
from rtp_llm_mori.utils.errors import PeerError, describe
from rtp_llm_mori.utils.intmath import cdiv

_STEP = "a step"


class Steps:
    """The state that a factory's layers share between calls."""

    def __init__(self, config: MoeConfig, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._alone = coordinator.size == 1 or config.partial_sums  # no rank waits for this one during a step
        self.one_thread = OneThread()  # for whatever runs rounds or talks to other ranks
        self.plan: Plan | None = None  # of the open step
        self._error_flags: ErrorFlags | None = None  # these two need the device, which the first layer brings
        self.watchdog: Watchdog | None = None
        self._config = config
        self._chunk_size, self._tp_size = config.max_tokens_per_rank, config.tp_size
        self._refusal: Exception | None = None  # raised when the open step ends
        self._pending_error: Exception | None = None  # raised here already; the next agreement tells the others
        self._calls: list[int] = []
        self._begun = 0
        self._number: Tensor | None = None
        # Digests of the plans and layer calls since the last agreement. A replayed graph hides its calls.
        self._plans = 0
        self._order: int | None = 0

    def error_flags(self, device: torch.device) -> ErrorFlags:
        """Those that every step reads as it ends."""
        self._error_flags = self._error_flags or ErrorFlags(device, self._config.expert_num)
        return self._error_flags

    def watch(self, device: torch.device) -> None:
        """From now on, a step that stalls ends the process."""
        self.watchdog = self.watchdog or Watchdog(device, self._coordinator.rank, self._config.timeout_s)

    @torch.inference_mode(False)  # or a step outside that mode could not write it
    def number_on(self, device: torch.device) -> Tensor:
        """[1] int32: the open step's number, where a replayed graph can read it. From now on steps cost a launch."""
        if self._number is None:
            self._number = torch.zeros(1, dtype=torch.int32, device=device)
        return self._number

    def check_open(self) -> None:
        self._coordinator.check_open()

    def agree(self, topic: str, num_tokens: int, refusal: Exception | None = None) -> Plan:
        """The plan for what the ranks hold. One rank's refusal makes them all raise."""
        self._check_can_open()
        if self._alone:
            if refusal:
                raise refusal
            return make_plan((num_tokens,), self._chunk_size)
        if is_capturing():
            raise RuntimeError(
                "ranks cannot agree inside a graph; open `with factory.step(num_tokens) as plan:` around "
                "the capture and around each replay, and key graphs by the plan"
            )
        return self._plan_for(self._exchange(topic, num_tokens, refusal))

    def open_step(self, num_tokens: int | None, counts: Sequence[int] | None) -> Plan:
        """The plan to give to `running`. From now on no other thread can open a step."""
        with self.one_thread:
            self.plan = self._plan_step(num_tokens, counts)
            return self.plan

    def _plan_step(self, num_tokens: int | None, counts: Sequence[int] | None) -> Plan:
        if counts is None:
            if _is_count(num_tokens):
                return self.agree(_STEP, int(num_tokens))
            return self.agree(_STEP, 0, ValueError(f"num_tokens is {num_tokens!r}; pass an int from 0, or counts"))
        self._check_can_open()
        if not isinstance(counts, Sized) or len(counts) != self._coordinator.size or not all(map(_is_count, counts)):
            error = ValueError(
                f"counts is {counts!r}; pass a list of {self._coordinator.size} ints from 0, one for each rank"
            )
            self._abort_if_distributed(error)  # they may have gone ahead, on a plan that this rank cannot know
            raise error
        plan = self._plan_for([int(count) for count in counts])
        self._plans = hash((self._plans, plan))
        return plan

    def plan_for_others(self) -> Plan | None:
        """The next step of a rank that has no more work, or None once no rank has any."""
        self._check_can_open()
        if self._alone:
            return None
        counts = self._exchange(_STEP, None, None)
        return None if set(counts) == {None} else self._plan_for(counts)

    @contextmanager
    def running(self, plan: Plan, watched: bool = True) -> Iterator[Plan]:
        """A step that is not `watched` may take any time, as a host's warm-up does."""
        self.plan, self._begun = plan, (self._begun + 1) % 2**31
        if self._number is not None and not is_capturing():
            self._number.fill_(self._begun)
        # A step that is captured whole runs nothing now, and its replays would report a stale number.
        watchdog = None if self.watchdog is None or not watched or is_capturing() else self.watchdog
        if watchdog:
            watchdog.begin_step()
        try:
            yield plan
        except BaseException as error:
            self._abort_if_distributed(error)  # nobody knows which calls it skipped, so its peers cannot be kept moving
            raise
        finally:
            with self.one_thread.lock:  # another thread's call in this step ends first
                refusal, self._refusal, self.plan = self._refusal, None, None
                calls, self._calls = self._calls, []
            if watchdog:
                watchdog.end_step()
        self._order = hash((self._order, *calls)) if calls and self._order is not None else None
        if error_found := refusal or self._device_error():
            if not self._alone:
                self._pending_error = PeerError(f"an earlier step went wrong: {describe(error_found)}")
            raise error_found

    def enter_layer(self, index: int, refusal: Exception | None) -> None:
        self._coordinator.check_open()
        if refusal and self._alone:
            raise refusal
        self._refusal = self._refusal or refusal
        self._calls.append(index)
        if self.watchdog:
            self.watchdog.reach(index)

    def finish(self) -> None:
        """The last agreement. The device must be idle, so that it has reported everything."""
        already_raised = self._pending_error
        try:
            self._exchange("closing", 0, self._device_error())
        except PeerError as error:
            if error is not already_raised:
                raise
        if self.watchdog:
            self.watchdog.stop()

    def fail_round(self, error: BaseException) -> None:
        """A round may be half done, so the next would meet its leftovers, even if the host catches the error."""
        if not self._alone or self.watchdog:
            self.abandon(error)

    def abandon(self, error: BaseException) -> None:
        if self.watchdog:
            self.watchdog.stop()
        self._coordinator.leave(describe(error))

    def _abort_if_distributed(self, error: BaseException) -> None:
        """A rank without peers can carry on after any error."""
        if not self._alone:
            self.abandon(error)

    def _check_can_open(self) -> None:
        self._coordinator.check_open()
        if self.plan is not None:
            raise RuntimeError("a step is already open, in this thread or another; steps do not nest or overlap")

    def _exchange(self, topic: str, num_tokens: int | None, refusal: Exception | None) -> list[int | None]:
        mine, error = (num_tokens, self._plans, self._order), refusal or self._pending_error
        self._plans, self._order, self._pending_error = 0, 0, None
        counts, plans, orders = zip(*self._coordinator.exchange(topic, mine, error), strict=True)
        if len(set(plans)) > 1:
            raise PeerError("ranks gave step() different counts, so those steps' results are wrong")
        if len(set(orders) - {None}) > 1:
            raise PeerError("ranks called the layers in a different order, so the last step's results are wrong")
        return list(counts)

    def _plan_for(self, held: Sequence[int | None]) -> Plan:
        counts, tp_size = [count or 0 for count in held], self._tp_size
        if self._config.partial_sums:
            if len(set(counts)) > 1:
                raise ValueError(f"ranks hold {counts} tokens; with partial_sums, all must hold the same ones")
            return make_plan((counts[0],), self._chunk_size)
        if any(count != counts[rank - rank % tp_size] for rank, count in enumerate(counts)):
            raise ValueError(f"ranks hold {counts} tokens; with tp_size {tp_size}, each group must hold the same ones")
        return make_plan(tuple(cdiv(count, tp_size) for count in counts), self._chunk_size)

    def _device_error(self) -> Exception | None:
        if not self._error_flags:
            return None
        message = self._error_flags.take()
        if mismatch := self._error_flags.take_mismatch():  # the cause of whatever else was reported
            return PeerError(mismatch)
        return ValueError(message) if message else None


def _is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and int(value) >= 0
