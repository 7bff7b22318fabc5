"""MoRI's symmetric heap, as one memory file that every rank maps."""

import ctypes
import fcntl
import mmap
import os
import re
import sys
import time

import numpy as np

ALIGNMENT = 256


class Violation(Exception):
    """On a GPU this would corrupt memory or deadlock."""


def abort(reason):
    """As a failed assert or HIP call does: no exception, no clean-up."""
    print(f"MoRI aborts: {reason}", file=sys.stderr, flush=True)
    os._exit(134)


def spin(is_done):
    """MoRI's waits have no timeout."""
    pause = 2e-5
    while not is_done():
        time.sleep(pause)
        pause = min(2 * pause, 1e-3)


def memory(address, size):
    """Raw bytes: whatever lies there, with no idea of the tensor's dtype or strides."""
    if size and not address:
        raise Violation("a kernel read a null pointer")
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8) if size else np.empty(0, np.uint8)


def unique_id():
    return f"/proc/{os.getpid()}/fd/{os.memfd_create('mori heap')}".encode().ljust(128, b"\0")


class Heap:
    def __init__(self, rank, ranks, unique_id):
        number, unit = re.match(r"(\d+)\D*?([KMG]?)(?:I?B)?$", os.getenv("MORI_SHMEM_HEAP_SIZE", "4G").upper()).groups()
        self.rank, self.ranks, self.size = rank, ranks, int(number) << 10 * " KMG".index(unit or " ")
        self._file = os.open(unique_id.rstrip(b"\0"), os.O_RDWR)
        os.ftruncate(self._file, ranks * self.size)
        self._bytes = np.frombuffer(mmap.mmap(self._file, ranks * self.size), np.uint8).reshape(ranks, self.size)
        self.base = self._bytes[rank].ctypes.data
        self.blocks = {}  # offset to size
        arrived = self.view(0, self.allocate(4), np.int32, 1)
        self.fetch_add(arrived, 1)
        spin(lambda: arrived[0] == ranks)

    def allocate(self, size):
        """The offset of the first gap that fits, or None."""
        offset, size = 0, -(-size // ALIGNMENT) * ALIGNMENT
        for start in sorted(self.blocks):
            if start - offset >= size:
                break
            offset = start + self.blocks[start]
        if offset + size > self.size:
            return None
        self.blocks[offset] = size
        return offset

    def view(self, rank, offset, dtype, count):
        """A peer's buffer is wherever this rank's is, whatever the peer really keeps there."""
        return self._bytes[rank, offset : offset + count * np.dtype(dtype).itemsize].view(dtype)

    def fetch_add(self, counter, amount):
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        before = int(counter[0])
        counter[0] = before + amount
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        return before
