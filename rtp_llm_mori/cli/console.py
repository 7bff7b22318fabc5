"""What commands say on standard error."""

import logging
import signal
import sys
import traceback

from rtp_llm_mori.utils.errors import PeerError

INTERRUPTED = 128 + signal.SIGINT


def show_log() -> None:
    log = logging.getLogger("rtp_llm_mori")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


def is_explained(error: Exception) -> bool:
    """Whether it names a cause that the user can fix. Anything else is a bug, and keeps its traceback."""
    if isinstance(error, ValueError | OSError | ImportError | PeerError):
        return True
    import torch

    return isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError)


def report(error: Exception) -> None:
    if not is_explained(error):
        traceback.print_exception(error)
    print(f"rtp-llm-mori: error: {error}", file=sys.stderr, flush=True)
