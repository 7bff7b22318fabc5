"""Waiting for ranks that are slow, without waiting for ones that are dead."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rtp_llm_mori.comm.coordinator import Coordinator


@contextmanager
def with_heartbeat(coordinator: Coordinator, topic: str) -> Iterator[None]:
    """`coordinator.all_or_none` for a block that may outlast `timeout_s`: a thread tells the others of progress."""
    if coordinator.has_heartbeat:  # the outer block speaks for this one
        yield
        return
    done = threading.Event()
    failures: list[Exception] = []

    def keep_in_touch() -> None:
        try:
            while not all(coordinator.exchange(f"waiting for {topic}", done.wait(coordinator.timeout_s / 5))):
                pass
        except Exception as error:
            failures.append(error)

    def wait_for_all() -> None:
        done.set()
        thread.join()
        if failures:
            raise failures[0]

    thread = threading.Thread(target=keep_in_touch, name="rtp_llm_mori loading", daemon=True)
    coordinator.has_heartbeat = True
    thread.start()
    with coordinator.all_or_none(topic):
        try:
            yield
        except Exception:
            wait_for_all()
            raise
        finally:
            coordinator.has_heartbeat = False
        wait_for_all()
