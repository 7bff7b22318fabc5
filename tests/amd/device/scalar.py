"""Scalar arithmetic, on Python's integers."""

import operator

from tests.amd.device.numbers import ONES_32, ONES_64, signed
from tests.amd.device.opcodes import any_of, opcode
from tests.amd.device.operands import read_scalar, write_scalar

COMPARISONS = {"lg": operator.ne} | {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "not": operator.invert,
}


def _operations(bits, is_signed):
    """By the name without its type: the function, and what makes SCC from its result and operands."""
    ones, count = 2**bits - 1, bits - 1

    def nonzero(result, *_):
        return result & ones != 0

    def overflows(result, *_):
        return result != (signed(result, bits) if is_signed else result & ones)

    def extract(a, field):
        size = field >> 16 & 127
        value = a >> (field & count) & 2**size - 1
        return signed(value, size) if is_signed and size else value

    return {
        **{name: (function, nonzero) for name, function in LOGIC.items()},
        **{f"lshl{n}_add": (lambda a, b, n=n: (a << n) + b, overflows) for n in range(1, 5)},
        "mov": (lambda a: a, None),
        "cselect": (lambda a, b, scc: a if scc else b, None),
        "add": (operator.add, overflows),
        "sub": (operator.sub, overflows),
        "addc": (lambda a, b, scc: a + b + scc, overflows),
        "subb": (lambda a, b, scc: a - b - scc, overflows),
        "mul": (operator.mul, None),
        "mul_hi": (lambda a, b: a * b >> 32, None),
        "min": (min, lambda _, a, b: a < b),
        "max": (max, lambda _, a, b: a > b),
        "abs": (abs, nonzero),
        "lshl": (lambda a, n: a << (n & count), nonzero),
        "lshr": (lambda a, n: a >> (n & count), nonzero),
        "ashr": (lambda a, n: a >> (n & count), nonzero),
        "bfe": (extract, nonzero),
        "bfm": (lambda size, start: 2 ** (size & count) - 1 << (start & count), None),
        "brev": (lambda a: int(f"{a:0{bits}b}"[::-1], 2), None),
        "bcnt1_i32": (int.bit_count, nonzero),
        "ff1_i32": (lambda a: (a & -a).bit_length() - 1, None),
        "flbit_i32": (lambda a: bits - a.bit_length() if a else -1, None),
        "flbit": (lambda a: bits - max(a, ~a).bit_length() if a not in (0, -1) else -1, None),
        "bitset0": (lambda n, old: old & ~(1 << (n & count)), None),
        "bitset1": (lambda n, old: old | 1 << (n & count), None),
    }


def _read(text, kind, bits):
    read = read_scalar(text, wide=bits == "64")
    return (lambda wave: signed(read(wave), int(bits))) if kind == "i" else read


def _short_constant(text, kind):
    return str(signed(int(text, 0), 16) if kind == "i" else int(text, 0) & 0xFFFF)


@opcode(rf"s_{any_of(_operations(32, False))}(k?)_([bui])(32|64)")
def _arithmetic(instruction, name, short, kind, bits):
    target, *sources = instruction.operands
    if short:
        sources = [*[target] * (name != "mov"), _short_constant(sources[0], kind)]
    sources += ["scc"] * (name in ("addc", "subb", "cselect")) + [target] * name.startswith("bitset")
    function, flag = _operations(int(bits), kind == "i")[name]
    reads, write = [_read(source, kind, bits) for source in sources], write_scalar(target)

    def step(wave):
        values = [read(wave) for read in reads]
        write(wave, result := function(*values))
        if flag:
            wave.scc = int(flag(result, *values))

    return step


@opcode(r"s_sext_i32_i(8|16)")
def _extend(instruction, bits):
    write, read = write_scalar(instruction.operands[0]), read_scalar(instruction.operands[1])
    return lambda wave: write(wave, signed(read(wave), int(bits)) & ONES_32)


@opcode(r"s_pack_([lh])([lh])_b32_b16")
def _pack(instruction, *halves):
    write, (a, b) = write_scalar(instruction.operands[0]), map(read_scalar, instruction.operands[1:])
    first, second = (16 * (half == "h") for half in halves)
    return lambda wave: write(wave, a(wave) >> first & 0xFFFF | b(wave) >> second << 16)


def _setting_scc(function, a, b):
    def step(wave):
        wave.scc = int(function(a(wave), b(wave)))

    return step


@opcode(rf"s_cmp(k?)_{any_of(COMPARISONS)}_([ui])(32|64)")
def _compare(instruction, short, name, kind, bits):
    a, b = instruction.operands
    b = _short_constant(b, kind) if short else b
    return _setting_scc(COMPARISONS[name], _read(a, kind, bits), _read(b, kind, bits))


@opcode(r"s_bitcmp([01])_b(32|64)")
def _compare_bit(instruction, wanted, bits):
    return _setting_scc(lambda a, n: a >> n % int(bits) & 1 == int(wanted), *map(read_scalar, instruction.operands))


@opcode(rf"s_{any_of(LOGIC)}_saveexec_b64")
def _save_exec(instruction, name):
    write, read = write_scalar(instruction.operands[0]), read_scalar(instruction.operands[1], wide=True)
    write_exec, read_exec = write_scalar("exec"), read_scalar("exec")

    def step(wave):
        old = read_exec(wave)
        new = LOGIC[name](read(wave), old) & ONES_64
        write(wave, old)
        write_exec(wave, new)
        wave.scc = int(new != 0)

    return step
