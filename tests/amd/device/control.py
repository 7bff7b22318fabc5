"""Branches, waits and modes."""

from tests.amd.device.memory import Fault
from tests.amd.device.opcodes import BARRIER, END, opcode, require
from tests.amd.device.operands import read_scalar, write_scalar


@opcode(r"s_nop|v_nop|s_setprio|s_sleep|buffer_inv|buffer_wbl2", "sc0 sc1")
def _timing_or_caches(instruction):
    return lambda wave: None


@opcode(r"s_(barrier|endpgm)")
def _stop(instruction, name):
    return lambda wave: BARRIER if name == "barrier" else END


@opcode(r"s_trap")
def _trap(instruction):
    def step(wave):
        raise Fault("is reached: an assertion failed")

    return step


@opcode(r"s_getpc_b64")
def _program_counter(instruction):
    """Code and its constants have no address here, but an assertion tests that its message has one."""
    write = write_scalar(instruction.operands[0])
    return lambda wave: write(wave, 4096)


@opcode(r"s_branch")
def _branch(instruction):
    return lambda wave: instruction.operands[0]


@opcode(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def _branch_if(instruction, source, condition):
    (label,), read, wanted = instruction.operands, read_scalar(source), condition in ("1", "nz")
    return lambda wave: label if bool(read(wave)) == wanted else None


@opcode(r"s_waitcnt", "vmcnt lgkmcnt expcnt")
def _wait(instruction):
    vm, lgkm = instruction.modifiers.get("vmcnt"), instruction.modifiers.get("lgkmcnt")

    def step(wave):
        if vm is not None:
            wave.vm.wait(vm)
        if lgkm is not None:
            wave.lgkm.wait(lgkm)

    return step


@opcode(r"s_setreg_imm32_b32")
def _set_mode(instruction):
    field, value = instruction.operands
    require(field == "hwreg(HW_REG_MODE,23,1)", instruction)
    return lambda wave: setattr(wave, "saturates", bool(int(value, 0)))
