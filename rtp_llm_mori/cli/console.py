"""What commands say on standard error."""

import logging
import signal
import sys
import traceback

import torch

from rtp_llm_mori.utils.errors import PeerError

INTERRUPTED = 128 + signal.SIGINT
# These name a cause that the user can fix. Anything else is a bug, and keeps its traceback.
EXPLAINED = (ValueError, OSError, ImportError, PeerError, torch.OutOfMemoryError, torch.distributed.DistError)


def show_log() -> None:
    log = logging.getLogger("rtp_llm_mori")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


def report(error: Exception) -> None:
    if not isinstance(error, EXPLAINED):
        traceback.print_exception(error)
    print(f"rtp-llm-mori: error: {error}", file=sys.stderr, flush=True)
