"""The chunk loop, which every router and executor runs in."""

from torch import Tensor

from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.routers.base import Router
from rtp_llm_mori.spec.plan import Plan
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.utils.intmath import cdiv
from rtp_llm_mori.utils.profiling import COMBINE, DISPATCH, EXPERTS, phase
from rtp_llm_mori.wire import Wire


def run_chunks(router: Router, executor: Executor, wire: Wire | None, plan: Plan, tokens: Rows, out: Tensor) -> None:
    """Fill `out`. Each round is combined before the next is sent, since routers reuse their buffers.

    A rank that has run out of tokens still takes part, to serve the others.
    """
    placement, moe_k = router.case.placement, tokens.ids.shape[1]
    for start, size, expected_rows in plan.each_round():
        chunk, target = tokens, out
        if plan.rounds > 1:
            span = slice(start, start + size)
            chunk, target = Rows(tokens.x[span], tokens.weights[span], tokens.ids[span]), out[span]
        chunk = Rows(chunk.x.contiguous(), chunk.weights.contiguous(), chunk.ids.contiguous())
        with phase(DISPATCH):
            handle = router.dispatch(wire.encode(chunk) if wire else chunk, size, target)
        with phase(EXPERTS):
            if placement.local and handle.results.shape[0]:
                rows = wire.decode(handle.rows) if wire else handle.rows
                executor.run(rows, handle.results, cdiv(expected_rows * moe_k, placement.ep_size))
            else:
                handle.results.zero_()
        with phase(COMBINE):
            router.combine(handle)
