"""Errors that cross ranks."""

UNEQUAL_ROUNDS = "Ranks also wait so if they run unequal numbers of rounds, after a skipped layer or with other counts"


class PeerError(RuntimeError):
    """Another rank failed, fell out of step or stopped answering."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
