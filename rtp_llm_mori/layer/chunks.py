"""The chunk loop, which every router and executor runs in."""

import torch
from torch import Tensor

from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.routers.local import LocalRouter
from rtp_llm_mori.routers.roll_call import RollCall
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.spec.tag import Tag, TaggedRows
from rtp_llm_mori.utils.intmath import cdiv
from rtp_llm_mori.utils.profiling import COMBINE, DISPATCH, EXPERTS, is_profiling, phase
from rtp_llm_mori.wire import Wire


def run_chunks(
    router: Router, roll_call: RollCall | None, executor: Executor, wire: Wire | None,
    plan: Plan, tag: Tag, tokens: Rows, out: Tensor,
) -> bool:  # fmt: skip
    """Fill `out`. Each round is combined before the next is sent, since routers reuse their buffers.

    A rank that has run out of tokens still takes part, to serve the others. Returns False if all ranks
    have seen that they are out of step, and have called the rounds off.
    """
    case = executor.case
    in_place = type(router) is LocalRouter and not wire and not is_profiling()
    for start, size, expected_rows in plan.each_round():
        chunk, target = tokens, out
        if plan.rounds > 1:
            span = slice(start, start + size)
            chunk, target = Rows(tokens.x[span], tokens.weights[span], tokens.ids[span]), out[span]
        x, weights, ids, _, _ = chunk
        if not (x.is_contiguous() and weights.is_contiguous() and ids.is_contiguous()):
            chunk = Rows(x.contiguous(), weights.contiguous(), ids.contiguous())
        expected_pairs = cdiv(expected_rows * case.config.moe_k, case.placement.ep_size)
        if in_place:  # the rest would do nothing, in a time that shows at decode
            _execute(executor, chunk, target, expected_pairs)
            continue
        with phase(DISPATCH):
            if roll_call and roll_call.calls_off(tags := roll_call.gather(tag)):
                out.fill_(torch.nan)
                return False
            handle = router.dispatch(TaggedRows.of(wire.encode(chunk) if wire else chunk, tag), size, target)
        with phase(EXPERTS):
            _execute(executor, handle.rows, handle.results, expected_pairs, wire)
        with phase(COMBINE):
            router.combine(handle)
            if roll_call:
                roll_call.check(tags, target)
    return True


def _execute(executor: Executor, rows: Rows, results: Tensor, expected_pairs: int, wire: Wire | None = None) -> None:
    if not (executor.case.placement.local and results.shape[0]):
        results.zero_()
        return
    rows = wire.decode(rows) if wire else rows
    if executor.writes_float32 or results.dtype == executor.case.dtype:
        executor.run(rows, results, expected_pairs)
    else:
        executor.run(rows, narrow := torch.empty_like(results, dtype=executor.case.dtype), expected_pairs)
        results.copy_(narrow)
