"""The matrix units. Products are summed exactly and rounded once, which the hardware does not promise."""

import numpy as np

from tests.amd.device.numbers import F16, F32, F64, U8, U16, from_bf16
from tests.amd.device.opcodes import any_of, opcode
from tests.amd.device.operands import read_vector, registers

DECODE = {
    "bf16": lambda wave, raw: from_bf16(raw.view(U16)),
    "f16": lambda wave, raw: raw.view(F16),
    **dict.fromkeys(["fp8_fp8", "f8f6f4"], lambda wave, raw: wave.fp8.values.take(raw.view(U8))),
}


@opcode(rf"v_mfma_f32_16x16x\d+_{any_of(DECODE)}")
def _multiply(instruction, kind):
    """Lane l has row l % 16 of A, column l % 16 of B, and quarter l // 16 of k.

    Its register r of the sums is row 4 (l // 16) + r, column l % 16.
    """
    (result, a, b, addend), decode = map(registers, instruction.operands), DECODE[kind]
    constant = None if addend else read_vector(instruction.operands[3], F32)

    def matrix(wave, named):
        words = wave.v[named.first : named.first + named.count].reshape(-1, 4, 16)
        return decode(wave, np.ascontiguousarray(words.T).reshape(16, -1)).astype(F64)

    def step(wave):
        product = (matrix(wave, a) @ matrix(wave, b).T).reshape(4, 4, 16).transpose(1, 0, 2).reshape(4, 64)
        start = wave.v_float[addend.first : addend.first + 4] if addend else constant(wave)
        wave.v_float[result.first : result.first + 4] = product + start

    return step
