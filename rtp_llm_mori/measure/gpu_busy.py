"""Refusing to measure on a GPU that another job is using."""

import logging
import time

import torch

_log = logging.getLogger(__name__)

_OWN_CONTEXT = 2 << 30  # more than a process takes before it allocates anything
_IDLE_PERCENT = 5
_SAMPLES, _PAUSE_S = 12, 0.25  # long enough for a job that has just ended to fade from both figures


def require_idle(device: torch.device) -> None:
    """Call it before this process runs anything. Process lists are no guide: in a container their ids are foreign."""
    if device.type != "cuda":
        return
    for _ in range(_SAMPLES):
        if not (sign := _sign_of_use(device)):
            return
        time.sleep(_PAUSE_S)
    raise ValueError(f"another job is using {device}: {sign}; stop it, choose other GPUs, or pass --allow_busy")


def _sign_of_use(device: torch.device) -> str | None:
    free, total = torch.cuda.mem_get_info(device)
    if (held := total - free - torch.cuda.memory_reserved(device)) > _OWN_CONTEXT:
        return f"{held / 2**30:.1f} GiB of its memory are taken"
    try:
        percent = torch.cuda.utilization(device)
    except Exception as error:  # it needs amdsmi or nvidia-ml-py, and each has exceptions of its own
        _log.warning(f"only the memory of {device} shows whether it is idle, since its load cannot be read: {error}")
        return None
    return f"it is {percent}% busy" if percent > _IDLE_PERCENT else None
