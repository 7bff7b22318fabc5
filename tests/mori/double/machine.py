"""The pretended hardware, and a record of what ran on it."""

from collections import deque
from dataclasses import dataclass, field


@dataclass
class Machine:
    arch: str = "gfx942"
    num_sms: int = 304
    ranks_per_node: int | None = None  # None is one node
    undersized: int = 1
    launches: deque = field(default_factory=lambda: deque(maxlen=256))  # (kernel, blocks, warps, rdma blocks)


machine = Machine()
