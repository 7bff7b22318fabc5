"""Refusing at once what could never fit, which would otherwise swap or be killed minutes later."""

import os
import resource

import torch

from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.utils.intmath import cdiv


def require_room(layer: RandomLayer, ep_size: int, tokens: int) -> None:
    """It counts the least that a rank holds: its weights, one expert of the reference, and all ranks' batch."""
    config, device = layer.config, layer.device
    weights = layer.expert_size * (cdiv(config.expert_num, ep_size) * layer.format.bits / 8 + 4)
    batch = ep_size * tokens * (10 * config.hidden_size + 4 * config.expert_num)
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", ep_size))
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // neighbours
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit)
    if weights + batch > room:
        raise ValueError(
            f"a rank needs at least {weights / 2**30:,.1f} GiB for its {layer.format} experts and "
            f"{batch / 2**30:,.1f} GiB for {tokens} tokens, and has {room / 2**30:,.1f} GiB on {device.type}; "
            "use a smaller shape, fewer tokens or more GPUs"
        )


def is_out_of_memory(message: str) -> bool:
    """From an error's type and text, since it may be another rank's. The CPU's allocator raises a RuntimeError."""
    return "MemoryError" in message or "can't allocate memory" in message
