"""The loop that keeps all ranks in step: exchange requests and outputs, then run one forward pass."""

import threading
import time

from rtp_llm_mori.serve.batcher import Batcher
from rtp_llm_mori.serve.messages import Request, StepInput, StepOutput
from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.utils.errors import describe

_HEARTBEAT_S = 0.5
_LOAD_INTERVAL_S = 0.5


def run_engine(batcher: Batcher, table: RequestTable | None, terminated: threading.Event) -> None:
    """Serve until the table has drained, which `terminated` on any rank begins. Only rank 0 has a table.

    Messages travel as JSON between the factory's ranks, so they open no port and share the factory's timeout.
    """
    try:
        _run(batcher, table, terminated)
    except BaseException as error:
        if table:
            table.fail(f"the server has stopped: {describe(error)}")
        raise


def _run(batcher: Batcher, table: RequestTable | None, terminated: threading.Event) -> None:
    coordinator = batcher.factory.coordinator
    heartbeat_s = min(_HEARTBEAT_S, coordinator.timeout_s / 4)  # idle ranks wait for rank 0, and must not give up on it
    outputs: list[StepOutput] = []
    load_due = 0.0
    while True:
        step = table.next_step_input(heartbeat_s) if table else None
        gathered = coordinator.exchange("serving", (step, outputs, terminated.is_set(), time.monotonic() >= load_due))
        if table:
            for _, their_outputs, is_terminated, _ in gathered:
                table.record(StepOutput(*output) for output in their_outputs)
                if is_terminated:
                    table.drain()
        step = StepInput(*gathered[0][0])
        if gathered[0][-1] or step.stop:  # by rank 0's clock, since all read the load together
            batcher.load.update()
            load_due = time.monotonic() + _LOAD_INTERVAL_S
        if step.stop:
            return
        for rank, request in step.new_requests:
            if rank == coordinator.rank:
                batcher.add(Request(*request))
        for rank, request_id in step.cancelled:
            if rank == coordinator.rank:
                batcher.cancel(request_id)
        outputs = batcher.step()
