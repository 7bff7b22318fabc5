"""Refusing a second thread, whose rounds would mix with the first's."""

from threading import RLock, current_thread


class OneThread:
    """A context that one thread at a time may be in. Another is refused, since ranks could queue in unlike orders."""

    def __init__(self) -> None:
        self.lock = RLock()

    def __enter__(self) -> None:
        if not self.lock.acquire(False):
            raise RuntimeError(
                f"thread {current_thread().name} called this FusedMoeFactory or one of its layers while another thread "
                "was inside a call; call from one thread at a time, or give each thread a factory of its own"
            )

    def __exit__(self, *_: object) -> None:
        self.lock.release()
