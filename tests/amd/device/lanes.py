"""Moving values between a wave's lanes."""

import re

import numpy as np

from tests.amd.device.numbers import LANE
from tests.amd.device.opcodes import opcode, require
from tests.amd.device.operands import read_scalar, read_vector, register_set, registers, write_scalar, write_vector

_ROW, _PLACE = LANE & 48, LANE & 15
# The lane that each lane's first operand comes from, or -1.
DPP_SOURCES = {
    "quad_perm": lambda order: LANE & 60 | np.array(order)[LANE & 3],
    "row_shr": lambda n: np.where(n <= _PLACE, LANE - n, -1),
    "row_shl": lambda n: np.where(_PLACE + n < 16, LANE + n, -1),
    "row_ror": lambda n: _ROW | (_PLACE - n) & 15,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_newbcast": lambda n: _ROW | n,
    "row_bcast": lambda n: {15: _ROW - 1, 31: np.where(LANE >= 32, 31, -1)}[n],
    "wave_shr": lambda _: LANE - 1,
}
DPP = " ".join([*DPP_SOURCES, "row_mask", "bank_mask", "bound_ctrl"])


def with_dpp(modifiers, function, reads, write):
    """A lane without a source gets 0 with `bound_ctrl`, and is otherwise not written."""
    (source,) = (DPP_SOURCES[name](value) for name, value in modifiers.items() if name in DPP_SOURCES)
    chosen = (modifiers["row_mask"] >> (LANE >> 4) & modifiers["bank_mask"] >> (LANE >> 2 & 3) & 1).astype(bool)

    def step(wave):
        active, (first, *others) = wave.active, (read(wave) for read in reads)
        valid = source >= 0 if active is True else (source >= 0) & active[source]
        result = function(np.where(valid, first[source], first.dtype.type(0)), *others)
        wave.active = active & chosen & ("bound_ctrl" in modifiers or valid)
        write(wave, result)
        wave.active = active

    return step


@opcode(r"v_readlane_b32")
def _read_lane(instruction):
    target, source, lane = instruction.operands
    write, read, lane = write_scalar(target), read_vector(source), read_scalar(lane)
    return lambda wave: write(wave, int(read(wave)[lane(wave) & 63]))


@opcode(r"v_readfirstlane_b32")
def _read_first_lane(instruction):
    write, read = write_scalar(instruction.operands[0]), read_vector(instruction.operands[1])
    return lambda wave: write(wave, int(read(wave)[np.argmax(wave.active)]))


@opcode(r"v_writelane_b32")
def _write_lane(instruction):
    at, (read, lane) = registers(instruction.operands[0]).first, map(read_scalar, instruction.operands[1:])

    def step(wave):
        wave.v[at, lane(wave) & 63] = read(wave)

    return step


@opcode(r"v_permlane(16|32)_swap_b32")
def _swap_lanes(instruction, distance):
    a, b = (registers(operand).first for operand in instruction.operands)
    low = LANE[LANE & int(distance) == 0]
    high = low + int(distance)

    def step(wave):
        require(wave.active is True, instruction)
        wave.v[a, high], wave.v[b, low] = wave.v[b, low], wave.v[a, high]

    return step


def _through_lds_unit(instruction, source):
    """These use no LDS, but count as its accesses do. Inactive lanes give 0."""
    target, *_, data = instruction.operands
    write, read, busy = write_vector(target), read_vector(data), register_set(target)

    def step(wave):
        write(wave, (read(wave) * wave.active)[source(wave)])
        wave.lgkm.issue(busy)

    return step


@opcode(r"ds_bpermute_b32", "offset")
def _permute(instruction):
    address, offset = read_vector(instruction.operands[1]), instruction.modifiers.get("offset", 0)
    return _through_lds_unit(instruction, lambda wave: (address(wave) + offset) >> 2 & 63)


@opcode(r"ds_swizzle_b32", "offset")
def _swizzle(instruction):
    match = re.fullmatch(r"swizzle\((SWAP|REVERSE),(\d+)\)", instruction.modifiers["offset"])
    require(match, instruction)
    source = LANE ^ int(match[2]) - (match[1] == "REVERSE")
    return _through_lds_unit(instruction, lambda wave: source)
