"""Reads, writes and atomics in LDS."""

import numpy as np

from tests.amd.device.numbers import I32, U8, U32
from tests.amd.device.opcodes import opcode
from tests.amd.device.operands import load_registers, read_vector, register_bytes, register_set, registers, write_vector

MODIFIERS = "offset offset0 offset1"


def _addressing(instruction, address, form, size):
    """A function of the wave that gives the active lanes, and the bytes of each. The forms "2" have two places."""
    modifiers, read = instruction.modifiers, read_vector(address, I32)
    unit = size * (64 if form == "2st64" else 1)
    offsets = [modifiers.get(f"offset{place}", 0) * unit for place in (0, 1)] if form else [modifiers.get("offset", 0)]
    span = np.concatenate([offset + np.arange(size) for offset in offsets])

    def locate(wave):
        lanes = slice(None) if wave.active is True else wave.active
        return lanes, read(wave)[lanes, None] + span

    return locate


@opcode(r"ds_read(2|2st64)?_([bui])(\d+)", MODIFIERS)
def _read(instruction, form, kind, bits):
    target, address = instruction.operands
    locate = _addressing(instruction, address, form, int(bits) // 8)
    first, busy = registers(target).first, register_set(target)

    def step(wave):
        lanes, at = locate(wave)
        values = np.zeros((64, at.shape[1]), U8)
        values[lanes] = wave.lds.read(wave.index, at)
        load_registers(wave, first, values, extend=kind == "i")
        wave.lgkm.issue(busy)

    return step


@opcode(r"ds_write(2|2st64)?_b(\d+)(_d16_hi)?", MODIFIERS)
def _write(instruction, form, bits, upper_half):
    (address, *data), size = instruction.operands, int(bits) // 8
    locate, firsts = _addressing(instruction, address, form, size), [registers(text).first for text in data]

    def step(wave):
        lanes, at = locate(wave)
        values = np.hstack([register_bytes(wave, first, size, upper_half) for first in firsts])
        wave.lds.write(wave.index, at, values[lanes])
        wave.lgkm.issue()

    return step


@opcode(r"ds_add(_rtn)?_u32", "offset")
def _add(instruction, returns):
    *_, address, data = instruction.operands
    locate, read, target = _addressing(instruction, address, None, 4), read_vector(data), instruction.operands[0]

    def step(wave):
        at, old, values = locate(wave)[1], np.zeros(64, U32), read(wave)
        wave.lds.check(at)
        for lane, start in zip(wave.active_lanes(), at[:, 0], strict=True):
            cell = wave.lds.bytes[start : start + 4].view(U32)
            old[lane] = cell[0]
            cell += values[lane]
        if returns:
            write_vector(target)(wave, old)
        wave.lgkm.issue(register_set(target) if returns else 0)

    return step
