"""Conversions, and arithmetic on numbers that share a register."""

import numpy as np

from tests.amd.device.lanes import DPP
from tests.amd.device.numbers import F16, F32, F64, FP4, I32, TYPES, U16, U32, U64, fma, from_bf16, to_bf16, to_f16
from tests.amd.device.opcodes import any_of, opcode, require
from tests.amd.device.operands import read_vector, registers
from tests.amd.device.vector import OPERATIONS, SDWA, elementwise, sources

ENCODE = {"bf16": to_bf16, "f16": to_f16}


def _op_sel(instruction):
    return instruction.modifiers.get("op_sel", [0] * 4)


def _scale(instruction, place):
    """Only the exponent counts. The forms without a scale have 1."""
    read = read_vector((*instruction.operands, "1.0")[place])

    def power(wave):
        exponent = (read(wave) >> 23 & 255).astype(I32)
        return np.where(exponent == 255, np.nan, 2.0 ** (exponent - 127))

    return power


def _source_part(instruction, size):
    low, high = _op_sel(instruction)[:2]
    select = f"WORD_{low}" if size == 16 else f"BYTE_{low + 2 * high}"
    return read_vector(instruction.operands[1], U32, instruction.modifiers.get("src0_sel", select))


@opcode(rf"v_cvt_{any_of(TYPES)}_{any_of(TYPES)}", f"{SDWA} {DPP}")
def _convert(instruction, result, source):
    def function(x):
        if result.startswith("f"):
            return x
        limits = np.iinfo(TYPES[result])
        return np.clip(np.trunc(np.nan_to_num(x.astype(F64))), limits.min, limits.max)

    reads = sources(instruction, instruction.operands[1:], [TYPES[source]])
    return elementwise(instruction, function, reads, TYPES[result])


@opcode(r"v_cvt_f32_ubyte([0-3])", SDWA)
def _from_byte(instruction, byte):
    reads = sources(instruction, instruction.operands[1:], [U32])
    return elementwise(instruction, lambda x: x >> 8 * int(byte) & 255, reads, F32)


@opcode(r"v_cvt_f32_bf16", SDWA)
def _from_bf16(instruction):
    return elementwise(instruction, from_bf16, sources(instruction, instruction.operands[1:], [U16]), F32)


@opcode(r"v_cvt_pk_(bf16|f16)_f32|v_pack_b32_f16")
def _pack(instruction, kind):
    encode, reads = ENCODE[kind or "f16"], sources(instruction, instruction.operands[1:], [F32 if kind else F16] * 2)
    return elementwise(instruction, lambda low, high: encode(low) | encode(high) << 16, reads, U32)


@opcode(r"v_cvt(?:_scalef32)?_f32_fp8", "op_sel src0_sel")
def _from_fp8(instruction):
    reads = [_source_part(instruction, 8), _scale(instruction, 2), lambda wave: wave.fp8.values]
    return elementwise(instruction, lambda code, scale, values: values[code & 255] * scale, reads, F32)


@opcode(r"v_cvt(?:_scalef32)?_pk_(f32|bf16|f16)_(fp8|fp4)", "op_sel src0_sel")
def _from_two_codes(instruction, result, source):
    bits = int(source[-1])

    def function(codes, scale, values):
        low, high = values[codes & 2**bits - 1] * scale, values[codes >> bits & 2**bits - 1] * scale
        if result == "f32":
            return np.stack([low, high], 1).astype(F32).view(U64)[:, 0]
        return ENCODE[result](low) | ENCODE[result](high) << 16

    values = (lambda wave: wave.fp8.values) if source == "fp8" else (lambda wave: FP4)
    reads = [_source_part(instruction, 2 * bits), _scale(instruction, 2), values]
    return elementwise(instruction, function, reads, U64 if result == "f32" else U32)


@opcode(r"v_cvt(?:_scalef32)?_pk_fp8_f32", "op_sel")
def _to_fp8(instruction):
    def function(low, high, scale, wave):
        return wave.fp8.encode(low / scale, wave.saturates) | wave.fp8.encode(high / scale, wave.saturates) << 8

    reads = [*sources(instruction, instruction.operands[1:3], [F32] * 2), _scale(instruction, 3), lambda wave: wave]
    return elementwise(instruction, function, reads, U16, half=_op_sel(instruction)[-1])


@opcode(r"v_fma_mix(lo_f16|hi_f16|_f32)", "op_sel op_sel_hi")
def _mixed_fma(instruction, result):
    """`op_sel_hi` says which sources are float16, and `op_sel` in which half."""
    choices = zip(instruction.modifiers.get("op_sel_hi", [0] * 3), _op_sel(instruction), strict=False)
    reads = [
        read_vector(text, F16, f"WORD_{half}") if is_narrow else read_vector(text, F32)
        for text, (is_narrow, half) in zip(instruction.operands[1:], choices, strict=True)
    ]
    if result == "_f32":
        return elementwise(instruction, fma, reads, F32)
    return elementwise(instruction, lambda *terms: fma(*terms).astype(F32), reads, F16, half=int(result == "hi_f16"))


@opcode(rf"v_pk_{any_of(OPERATIONS)}_([buif]16)", "op_sel op_sel_hi neg_lo neg_hi")
def _on_halves(instruction, name, kind):
    modifiers, dtype, reads = instruction.modifiers, TYPES[kind], []
    for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        for place, text in enumerate(instruction.operands[1:]):
            half = modifiers.get(select, [default] * 3)[place]
            require(registers(text) or not half or text == "0" or text.startswith("0x"), instruction)
            text = f"neg({text})" if modifiers.get(negate, [0] * 3)[place] else text
            reads.append(read_vector(text, dtype, f"WORD_{half}"))

    def function(*values):
        parts = values[: len(values) // 2], values[len(values) // 2 :]
        low, high = (OPERATIONS[name](*part).astype(dtype).view(U16).astype(U32) for part in parts)
        return low | high << 16

    return elementwise(instruction, function, reads, U32)
