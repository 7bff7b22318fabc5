"""The card's memory and a workgroup's LDS, each with its checks."""

import ctypes
from contextlib import nullcontext

import numpy as np

from tests.amd.device.numbers import I32, U8


class Fault(Exception):
    """The kernel did what it must not."""


class Memory:
    """This process's own, of which a launch may touch `buffers`: their addresses and sizes."""

    atomically = nullcontext

    def __init__(self, buffers):
        self.spans = sorted((address, address + size) for address, size in buffers if size)
        self._base = self.spans[0][0]
        size = max(end for _, end in self.spans) - self._base
        self.bytes = np.frombuffer((ctypes.c_uint8 * size).from_address(self._base), U8)

    def locate(self, addresses, size):
        """[lanes, size] indices into `bytes`."""
        if addresses.size:
            self.check(addresses, size)
        return (addresses - self._base)[:, None] + np.arange(size)

    def check(self, addresses, size):
        """All lanes must stay in one buffer, so that one that runs on into the next is seen."""
        low, high = int(addresses.min()), int(addresses.max()) + size
        if not any(start <= low and high <= end for start, end in self.spans):
            start, end = min(self.spans, key=lambda span: max(span[0] - low, high - span[1]))
            raise Fault(f"is out of bounds: bytes {low - start} to {high - start} of a buffer of {end - start}")


class Lds:
    """Each byte has stamps of its last write and read. A stamp is the epoch, which barriers raise, plus the wave."""

    _SEVERAL_WAVES, _EPOCH, _BEING_COPIED = 31, 32, 2**30

    def __init__(self, size):
        self.bytes, self._epoch = np.full(size, 255, U8), self._EPOCH  # NaN, in every format
        self._written, self._read = np.zeros(size, I32), np.zeros(size, I32)

    def pass_barrier(self):
        self._epoch += self._EPOCH

    def read(self, wave, at):
        self.check(at)
        if self._by_others(self._written[at], wave).any():
            raise Fault(
                "races: it reads LDS that is being copied to, or that another wave wrote since the last barrier"
            )
        self._read[at] = self._epoch + np.where(self._by_others(self._read[at], wave), self._SEVERAL_WAVES, wave)
        return self.bytes[at]

    def write(self, wave, at, values):
        """Waves may all write the same value, as they do when a result is replicated."""
        self.check(at)
        used = self._by_others(self._written[at], wave) | self._by_others(self._read[at], wave)
        if (used & (self.bytes[at] != values)).any():
            raise Fault("races: it changes LDS that another wave used since the last barrier")
        self.bytes[at], self._written[at] = values, self._epoch + wave

    def start_copy(self, wave, at, values):
        """Gives what lands it, to be called as late as the hardware might: at the `s_waitcnt`."""
        self.check(at)
        if self._by_others(self._read[at], wave).any():
            raise Fault("races: it copies to LDS that another wave read since the last barrier")
        self._written[at] = self._BEING_COPIED

        def land():
            self.bytes[at], self._written[at] = values, self._epoch + wave

        return land

    def check(self, at):
        if at.size and (at.min() < 0 or at.max() >= len(self.bytes)):
            raise Fault(f"is out of bounds: LDS bytes {at.min()} to {at.max()} of {len(self.bytes)}")

    def _by_others(self, stamps, wave):
        return (stamps >= self._epoch) & (stamps != self._epoch + wave)
