"""Loads, stores and atomics outside LDS. They take effect at once, but their registers stay busy until a wait."""

import numpy as np

from tests.amd.device.memory import Fault
from tests.amd.device.numbers import F32, I32, I64, LANE, U8, U32, U64, signed
from tests.amd.device.opcodes import any_of, opcode, require
from tests.amd.device.operands import (
    load_registers,
    read_scalar,
    read_vector,
    register_bytes,
    register_set,
    registers,
    write_vector,
)
from tests.amd.device.wave import M0

SIZES = {"byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2}
SIZES |= {"dword": 4} | {f"dwordx{words}": 4 * words for words in (2, 3, 4, 8, 16)}
# The type of an atomic, and the new value from the old one and the operand.
ATOMICS = {
    "add": (U32, np.add),
    "add_x2": (U64, np.add),
    "add_f32": (F32, np.add),
    "or": (U32, np.bitwise_or),
    "smax": (I32, np.maximum),
    "umax": (U32, np.maximum),
    "swap": (U32, lambda old, new: new),
    "swap_x2": (U64, lambda old, new: new),
}
NO_LDS = 2**31 - 1  # where Triton sends a copy that the hardware is to drop, as it does any write past LDS
MODIFIERS = "offset offen sc0 sc1 nt"


def _addressing(instruction, space, address, size):
    """A function of the wave that gives the lanes that take part, an array of bytes, and their indices in it."""
    operands, offset = instruction.operands, instruction.modifiers.get("offset", 0)
    base = "off" if space == "flat" else operands[-1]
    is_whole = space in ("flat", "global") and base == "off"
    read, read_base = (
        read_vector(address.replace("off", "0"), I64 if is_whole else U32),
        read_scalar(base.replace("off", "0")),
    )

    def locate(wave):
        lanes, at = wave.active_lanes(), np.broadcast_to(read(wave).astype(I64) + offset, 64)
        start = read_base(wave)
        if space == "buffer":
            first = registers(operands[-2]).first
            low, high, records = wave.s[first : first + 3]
            require(not high >> 16 & 0x3FFF, instruction)  # a stride
            # Lanes past the range load zeros and store nothing, which is how Triton masks. `start` is not counted.
            lanes, start = lanes[at[lanes] + size <= records], start + (low | (high & 0xFFFF) << 32)
        at = at[lanes] + start
        if space != "scratch":
            return lanes, wave.memory.bytes, wave.memory.locate(at, size)
        if (at + size > wave.scratch.shape[1]).any():
            raise Fault(f"is out of bounds: byte {at.max() + size} of {wave.scratch.shape[1]} of scratch")
        return lanes, wave.scratch.reshape(-1), (lanes * wave.scratch.shape[1] + at)[:, None] + np.arange(size)

    return locate


def _issue(wave, space, busy=0):
    wave.vm.issue(busy)
    if space == "flat":  # it might have gone to LDS
        wave.lgkm.issue()


@opcode(rf"(buffer|global|flat|scratch)_load_(lds_)?{any_of(SIZES)}", f"{MODIFIERS} lds")
def _load(instruction, space, lds_form, kind):
    size, to_lds = SIZES[kind], lds_form or "lds" in instruction.modifiers
    locate = _addressing(instruction, space, instruction.operands[0 if to_lds else 1], size)

    def fetch(wave):
        values, (lanes, memory, at) = np.zeros((64, size), U8), locate(wave)
        values[lanes] = memory[at]
        return values

    def copy_to_lds(wave):
        lanes = wave.active_lanes() if wave.s[M0] != NO_LDS else LANE[:0]
        at = wave.s[M0] + instruction.modifiers.get("offset", 0) + lanes * size
        wave.vm.issue(land=wave.lds.start_copy(wave.index, at[:, None] + np.arange(size), fetch(wave)[lanes]))

    if to_lds:
        require(size in (4, 16), instruction)
        return copy_to_lds
    first, busy = registers(instruction.operands[0]).first, register_set(instruction.operands[0])

    def step(wave):
        load_registers(wave, first, fetch(wave), extend=kind in ("sbyte", "sshort"))
        _issue(wave, space, busy)

    return step


@opcode(rf"(buffer|global|flat|scratch)_store_{any_of(SIZES)}(_d16_hi)?", MODIFIERS)
def _store(instruction, space, kind, upper_half):
    address, data = instruction.operands[1::-1] if space == "buffer" else instruction.operands[:2]
    locate, first = _addressing(instruction, space, address, SIZES[kind]), registers(data).first

    def step(wave):
        lanes, memory, at = locate(wave)
        memory[at] = register_bytes(wave, first, SIZES[kind], upper_half)[lanes]
        _issue(wave, space)

    return step


@opcode(rf"(buffer|global|flat)_atomic_{any_of(ATOMICS)}", MODIFIERS)
def _atomic(instruction, space, name):
    """With `sc0` it returns the old value."""
    (dtype, function), operands, returns = ATOMICS[name], instruction.operands, "sc0" in instruction.modifiers
    address, data = operands[1::-1] if space == "buffer" else operands[returns : returns + 2]
    locate, read = _addressing(instruction, space, address, dtype.itemsize), read_vector(data, dtype)

    def step(wave):
        (lanes, memory, at), values, old = locate(wave), read(wave), np.zeros_like(LANE, dtype)
        with wave.memory.atomically():
            for lane, start in zip(lanes, at[:, 0], strict=True):
                cell = memory[start : start + dtype.itemsize].view(dtype)
                old[lane], cell[0] = cell[0], function(cell[0], values[lane])
        if returns:
            write_vector(operands[0], dtype)(wave, old)
        _issue(wave, space, register_set(operands[0]) if returns else 0)

    return step


@opcode(rf"s_load_{any_of(SIZES)}", "offset")
def _load_scalars(instruction, kind):
    target, base, more = instruction.operands
    (_, first, count), base, more, busy = registers(target), read_scalar(base), read_scalar(more), register_set(target)

    def step(wave):
        address = base(wave) + signed(more(wave)) + instruction.modifiers.get("offset", 0) & ~3
        (at,) = wave.memory.locate(np.array([address]), SIZES[kind])
        wave.s[first : first + count] = wave.memory.bytes[at].view(U32).tolist()
        wave.lgkm.issue_unordered(busy)

    return step
