"""From an operand's text to a function that reads it from a wave, or writes it."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.amd.device.numbers import F32, I32, ONES_32, ONES_64, U8, U16, U32, U64, mask_to_lanes
from tests.amd.device.wave import ACCUMULATORS, EXEC, M0, VCC


class Registers(NamedTuple):
    file: str  # "s" or "v"
    first: int
    count: int


NAMED = {"m0": Registers("s", M0, 1)}
for name, first in (("vcc", VCC), ("exec", EXEC)):
    NAMED[name] = Registers("s", first, 2)
    NAMED[f"{name}_lo"], NAMED[f"{name}_hi"] = Registers("s", first, 1), Registers("s", first + 1, 1)


@cache
def registers(text):
    """None for a constant."""
    if not (match := re.fullmatch(r"([vsa])\[?(\d+)(?::(\d+)\])?", text)):
        return NAMED.get(text)
    file, first, last = match[1], int(match[2]), int(match[3] or match[2])
    return Registers("s" if file == "s" else "v", first + ACCUMULATORS * (file == "a"), last - first + 1)


def register_set(*texts):
    """As the bits that `Counter` takes."""
    found = 0
    for text in texts:
        if named := registers(re.sub(r"^-|\||^\w+\(|\)$", "", text)):
            found |= (2**named.count - 1) << named.first + 128 * (named.file == "v")
    return found


def _constant(text, size):
    if "@rel32" in text:  # a symbol's distance from the program counter
        return 0
    if "." in text:
        return int(np.array(float(text), f"f{size}").view(f"u{size}"))
    return int(text, 0) & (ONES_64 if size == 8 else ONES_32)


def read_scalar(text, wide=False):
    if text in ("scc", "src_scc"):
        return lambda wave: wave.scc
    if not (named := registers(text)):
        value = _constant(text, 8 if wide else 4)
        return lambda wave: value
    at = named.first
    return (lambda wave: wave.s[at] | wave.s[at + 1] << 32) if named.count == 2 else (lambda wave: wave.s[at])


def write_scalar(text):
    _, at, count = registers(text)

    def write(wave, value):
        wave.s[at] = value & ONES_32
        if count == 2:
            wave.s[at + 1] = value >> 32 & ONES_32
        if at >= EXEC:
            mask = wave.s[EXEC] | wave.s[EXEC + 1] << 32
            wave.active = mask == ONES_64 or mask_to_lanes(mask)

    return write


def read_mask(text):
    read = read_scalar(text, wide=True)
    return lambda wave: mask_to_lanes(read(wave))


def _part(select):
    """The first bit and the size of what SDWA calls BYTE_n, WORD_n or DWORD."""
    size = {"B": 8, "W": 16, "D": 32}[select[0]]
    return 0 if size == 32 else size * int(select[-1]), size


@cache
def read_vector(text, dtype=U32, select="DWORD"):
    """It gives an array of 64 lanes, or of one if they are all the same."""
    for pattern, change in ((r"-([a-z|].*)|neg\((.*)\)", np.negative), (r"\|(.*)\||abs\((.*)\)", np.abs)):
        if match := re.fullmatch(pattern, text):
            return _then(read_vector(match[1] or match[2], dtype, select), change)
    extends = text.startswith("sext(")
    text, bits = text[5:-1] if extends else text, U64 if dtype.itemsize == 8 else U32
    named = registers(text)
    if not named:
        value = np.array([_constant(text, dtype.itemsize)], bits)
        read = lambda wave: value
    elif named.file == "s":
        read = _then(read_scalar(text), lambda value: np.array([value], bits))
    else:
        at = named.first
        if bits == U64:
            return lambda wave: np.ascontiguousarray(wave.v[at : at + 2].T).view(dtype)[:, 0]
        read = lambda wave: wave.v[at]
        if dtype.itemsize == 4 and select == "DWORD":
            return {U32: read, I32: lambda wave: wave.v_int[at], F32: lambda wave: wave.v_float[at]}[dtype]
    if select != "DWORD":
        start, size = _part(select)
        read = _then(read, lambda x: ((x << 32 - size - start).view(I32 if extends else U32) >> 32 - size).view(U32))
    return _then(read, lambda x: (x.astype(U16) if dtype.itemsize == 2 else x).view(dtype))


def _then(read, change):
    return lambda wave: change(read(wave))


@cache
def write_vector(text, dtype=U32, select="DWORD", preserve=False):
    """It writes the active lanes. What a narrower value leaves of the register is cleared, unless preserved."""
    at, (start, size) = registers(text).first, _part(select)
    field = np.uint32(2**size - 1 << start)
    kept = ~field if preserve else np.uint32(0)

    def write_pair(wave, x):
        words = np.ascontiguousarray(x.astype(dtype)).view(U32).reshape(-1, 2)
        np.copyto(wave.v[at : at + 2], words.T, where=wave.active)

    def write_whole(wave, x):
        if wave.active is True:
            wave.v[at] = x.astype(dtype, copy=False).view(U32)
        else:
            np.copyto(wave.v[at], x.astype(dtype, copy=False).view(U32), where=wave.active)

    def write_part(wave, x):
        bits = x.astype(dtype).view(f"u{dtype.itemsize}").astype(U32)
        np.copyto(wave.v[at], bits << start & field | wave.v[at] & kept, where=wave.active)

    return write_pair if dtype.itemsize == 8 else write_whole if dtype.itemsize == 4 and size == 32 else write_part


def load_registers(wave, first, data, extend=False):
    """From [64, bytes]."""
    size = data.shape[1]
    words = data.view(U32) if size >= 4 else data.view(f"{'i' if extend else 'u'}{size}").astype(I32).view(U32)
    np.copyto(wave.v[first : first + words.shape[1]], words.T, where=wave.active)


def register_bytes(wave, first, size, upper_half=False):
    """[64, size]."""
    start = 2 if upper_half else 0
    return np.ascontiguousarray(wave.v[first : first + (size + 3) // 4].T).view(U8)[:, start : start + size]
