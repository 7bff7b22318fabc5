"""The chunk loop, which every router and executor runs in."""

import torch
from torch import Tensor

from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.routers.roll_call import RollCall
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tag import Tag, TaggedRows
from rtp_llm_mori.utils.intmath import cdiv
from rtp_llm_mori.utils.profiling import COMBINE, DISPATCH, EXPERTS, phase
from rtp_llm_mori.wire import Wire


def run_chunks(
    router: Router, roll_call: RollCall | None, executor: Executor, wire: Wire | None,
    plan: Plan, tag: Tag, tokens: Rows, out: Tensor,
) -> bool:  # fmt: skip
    """Fill `out`. Each round is combined before the next is sent, since routers reuse their buffers.

    A rank that has run out of tokens still takes part, to serve the others. Returns False if all ranks
    have seen that they are out of step, and have called the rounds off.
    """
    placement, moe_k = executor.case.placement, tokens.ids.shape[1]
    for start, size, expected_rows in plan.each_round():
        chunk, target = tokens, out
        if plan.rounds > 1:
            span = slice(start, start + size)
            chunk, target = Rows(tokens.x[span], tokens.weights[span], tokens.ids[span]), out[span]
        chunk = Rows(chunk.x.contiguous(), chunk.weights.contiguous(), chunk.ids.contiguous())
        with phase(DISPATCH):
            if roll_call and roll_call.calls_off(tags := roll_call.gather(tag)):
                out.fill_(torch.nan)
                return False
            handle = router.dispatch(TaggedRows.of(wire.encode(chunk) if wire else chunk, tag), size, target)
        with phase(EXPERTS):
            if placement.local and handle.results.shape[0]:
                rows = wire.decode(handle.rows) if wire else handle.rows
                _execute(executor, rows, handle.results, cdiv(expected_rows * moe_k, placement.ep_size))
            else:
                handle.results.zero_()
        with phase(COMBINE):
            router.combine(handle)
            if roll_call:
                roll_call.check(tags, target)
    return True


def _execute(executor: Executor, rows: Rows, results: Tensor, expected_pairs: int) -> None:
    if executor.writes_float32 or results.dtype == executor.case.dtype:
        executor.run(rows, results, expected_pairs)
    else:
        executor.run(rows, narrow := torch.empty_like(results, dtype=executor.case.dtype), expected_pairs)
        results.copy_(narrow)
