"""Running a kernel's workgroups."""

import re
from itertools import product

import numpy as np

from tests.amd.device import control, lanes, lds, loads, matrix, narrow, scalar, vector  # noqa: F401 (they fill the table)
from tests.amd.device.assembly import parse
from tests.amd.device.memory import Fault, Lds, Memory
from tests.amd.device.numbers import ONES_32, U8, U16, U32, Fp8
from tests.amd.device.opcodes import BARRIER, END, Unknown, translate
from tests.amd.device.operands import register_set
from tests.amd.device.wave import Wave

FP8 = {"gfx942": Fp8(fnuz=True), "gfx950": Fp8(fnuz=False)}
PACKET_BYTES = 64


class Kernel:
    def __init__(self, assembly, name, arch):
        self.program, self._fp8 = parse(assembly, name), FP8[arch]
        self._steps = [None] * len(self.program.instructions)  # each is translated when it is first reached
        if self.program.settings["float_denorm_mode_32"] != 3:
            raise Unknown(f"{name} flushes subnormal numbers")

    def launch(self, grid, waves, lds_bytes, values, buffers):
        """One workgroup after another. `values` are the arguments, each as its bytes or as an integer."""
        block = self.pack_arguments(grid, waves, lds_bytes, values)
        memory = Memory([*buffers, (block.ctypes.data, block.nbytes)])
        for group in self.workgroups(grid, waves, lds_bytes, block, memory):
            while group := [wave for wave in group if self.run(wave) is BARRIER]:
                group[0].lds.pass_barrier()

    def pack_arguments(self, grid, waves, lds_bytes, values):
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": lds_bytes}
        for axis, count, size in zip("xyz", grid, (64 * waves, 1, 1), strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        given = [argument for argument in self.program.arguments if not argument.kind.startswith("hidden")]
        values = dict(zip(given, values, strict=True))
        # Scalar loads may read ahead. The dispatch packet comes last, and of it only the workgroup's size is filled in.
        block = np.zeros(self.program.settings["kernarg_size"] // 64 * 64 + 64 + PACKET_BYTES, U8)
        block[-PACKET_BYTES:].view(U16)[2:5] = 64 * waves, 1, 1
        for argument in self.program.arguments:
            offset, size, kind = argument
            value = values.get(argument, hidden.get(kind, 0))
            block[offset : offset + size] = list(
                value if isinstance(value, bytes) else (value % 256**size).to_bytes(size, "little")
            )
        return block

    def workgroups(self, grid, waves, lds_bytes, block, memory):
        """The waves of each, with the scalar registers that the kernel's settings ask for."""
        settings = self.program.settings
        arguments, packet = ([at & ONES_32, at >> 32] for at in (block.ctypes.data, block[-PACKET_BYTES:].ctypes.data))
        null = [0, 0]  # for the queue and the dispatch's id, so that reading through them faults
        scalars = [
            *packet * settings["user_sgpr_dispatch_ptr"],
            *null * settings["user_sgpr_queue_ptr"],
            *arguments,
            *null * settings["user_sgpr_dispatch_id"],
            *block.view(U32)[: settings.get("user_sgpr_kernarg_preload_length", 0)].tolist(),
        ]
        assert len(scalars) == settings["user_sgpr_count"]
        for place in product(*map(range, reversed(grid))):
            ids = [
                at
                for axis, at in zip("xyz", reversed(place), strict=True)
                if settings[f"system_sgpr_workgroup_id_{axis}"]
            ]
            shared = (memory, Lds(lds_bytes + settings["group_segment_fixed_size"]), self._fp8)
            yield [
                Wave(index, scalars + ids, *shared, settings["private_segment_fixed_size"]) for index in range(waves)
            ]

    @np.errstate(all="ignore")
    def run(self, wave, pause_in_loops=False):
        """Until BARRIER or END, which it gives; or, if it is to pause, until a jump back."""
        steps, labels, vm, lgkm = self._steps, self.program.labels, wave.vm, wave.lgkm
        try:
            while True:
                step, after_vm, after_lgkm = steps[wave.pc] or self._translate(wave.pc)
                if after_vm & vm.busy or after_lgkm & lgkm.busy:
                    raise Fault("uses a register before its s_waitcnt")
                outcome = step(wave)
                wave.pc += 1
                if outcome is BARRIER or outcome is END:
                    return outcome
                if outcome is not None:
                    goes_back, wave.pc = labels[outcome] < wave.pc, labels[outcome]
                    if goes_back and pause_in_loops:
                        return None
        except Fault as fault:
            text = self.program.instructions[wave.pc].text
            raise Fault(f"{self.program.name}, wave {wave.index}: `{text}` {fault}") from None

    def _translate(self, pc):
        """The step, and the registers that must not be waiting for `vmcnt` and for `lgkmcnt`."""
        instruction = self.program.instructions[pc]
        used, read = register_set(*instruction.operands), register_set(*instruction.operands[1:])
        # Loads of one kind return in order, so one may overwrite what another has yet to write.
        is_load = (
            re.match(r"(buffer|global|flat|scratch)_load_(?!lds)", instruction.opcode)
            and "lds" not in instruction.modifiers
        )
        is_lds_read = re.match(r"ds_(read|bpermute|swizzle)", instruction.opcode)
        self._steps[pc] = translate(instruction), read if is_load else used, read if is_lds_read else used
        return self._steps[pc]
