"""What commands say on standard error."""

import logging
import signal
import sys
import traceback

from rtp_llm_mori.utils.errors import PeerError, describe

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

    from rtp_llm_mori.measure.memory import is_out_of_memory

    return isinstance(error, torch.distributed.DistError) or is_out_of_memory(describe(error))


def report(error: Exception) -> None:
    if not is_explained(error):
        traceback.print_exception(error)
    print(f"rtp-llm-mori: error: {str(error) or type(error).__name__}", file=sys.stderr, flush=True)
