"""Errors that cross ranks."""


class PeerError(RuntimeError):
    """Another rank failed, fell out of step or stopped answering."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
