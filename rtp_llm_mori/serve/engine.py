"""The loop that keeps all ranks in step: swap news, then run one forward pass."""

import threading
import time

from rtp_llm_mori.serve.batcher import Batcher
from rtp_llm_mori.serve.messages import Event, Mail, Order
from rtp_llm_mori.serve.request_table import Desk
from rtp_llm_mori.utils.errors import describe

_HEARTBEAT_S = 0.5


def run_engine(batcher: Batcher, desk: Desk | None, terminated: threading.Event) -> None:
    """Serve until the desk has drained, which `terminated` on any rank begins. Only rank 0 has a desk.

    News travels as JSON on the factory's own link, so it opens no port and shares the factory's timeout.
    """
    try:
        _run(batcher, desk, terminated)
    except BaseException as error:
        if desk:
            desk.fail(f"the server has stopped: {describe(error)}")
        raise


def _run(batcher: Batcher, desk: Desk | None, terminated: threading.Event) -> None:
    coordinator = batcher.factory.coordinator
    heartbeat_s = min(_HEARTBEAT_S, coordinator.timeout_s / 4)  # idle ranks wait for rank 0, and must not give up on it
    events: list[Event] = []
    tally_due = 0.0
    while True:
        mail = desk.take_mail(heartbeat_s) if desk else None
        expert_tokens: list[int] = []
        if time.monotonic() >= tally_due or any(event.is_last for event in events):
            expert_tokens, tally_due = batcher.tally.take(), time.monotonic() + heartbeat_s
        news = coordinator.exchange("serving", (mail, events, expert_tokens, terminated.is_set()))
        if desk:
            for _, their_events, their_tokens, is_terminated in news:
                desk.record((Event(*event) for event in their_events), their_tokens)
                if is_terminated:
                    desk.drain()
        mail = Mail(*news[0][0])
        if mail.stop:
            return
        for rank, order in mail.orders:
            if rank == coordinator.rank:
                batcher.add(Order(*order))
        for rank, request_id in mail.cancelled:
            if rank == coordinator.rank:
                batcher.cancel(request_id)
        events = batcher.step()
