"""A wave's registers, and the accesses that it has not yet waited for."""

from collections import deque

import numpy as np

from tests.amd.device.numbers import F32, I32, LANE, ONES_32, U8, U32

VCC, M0, EXEC = 106, 124, 126  # among the scalar registers
ACCUMULATORS = 256  # where they start among the vector registers


class Counter:
    """`vmcnt` or `lgkmcnt`. Sets of registers are the bits of an integer."""

    def __init__(self):
        self._queue, self._unordered = deque(), 0
        self.busy = 0  # the registers that are still to be written

    def issue(self, registers=0, land=None):
        self._queue.append((registers, land))
        self.busy |= registers

    def issue_unordered(self, registers):
        """A scalar load may return at any time, so only a wait for all covers it."""
        self._unordered |= registers
        self.busy |= registers

    def wait(self, left):
        while len(self._queue) > left:
            if land := self._queue.popleft()[1]:
                land()
        self.busy = self._unordered = self._unordered if left else 0
        for registers, _ in self._queue:
            self.busy |= registers


class Wave:
    """What nobody has written holds NaN, or a wild address."""

    def __init__(self, index, first_scalars, memory, lds, fp8, scratch_bytes):
        self.index, self.memory, self.lds, self.fp8 = index, memory, lds, fp8
        self.v = np.full((2 * ACCUMULATORS, 64), 0xFFFFDEAD, U32)
        self.v[0] = index * 64 + LANE
        self.v_int, self.v_float = self.v.view(I32), self.v.view(F32)
        self.s = [*first_scalars, *[0xDEADBEEF] * (EXEC - len(first_scalars)), ONES_32, ONES_32]
        self.active = True  # EXEC as an array, or True for all lanes, which is quicker
        self.scratch = np.full((64, scratch_bytes), 255, U8)
        self.vm, self.lgkm = Counter(), Counter()
        self.pc = self.scc = 0
        self.saturates = False  # in conversions to FP8

    def active_lanes(self):
        return LANE if self.active is True else LANE[self.active]
