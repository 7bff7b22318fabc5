"""Vector arithmetic, in which each lane works alone."""

import operator

import numpy as np

from tests.amd.device.lanes import DPP, with_dpp
from tests.amd.device.numbers import F32, I32, I64, LANE, ONES_32, TYPES, U8, U32, U64, fma, lanes_to_mask
from tests.amd.device.opcodes import any_of, opcode, require
from tests.amd.device.operands import read_mask, read_vector, registers, write_scalar, write_vector

SDWA = "src0_sel src1_sel dst_sel dst_unused"
TINY = 2.0**-126


def sources(instruction, operands, dtypes):
    selects = (instruction.modifiers.get(f"src{place}_sel", "DWORD") for place in range(3))
    return [read_vector(*source) for source in zip(operands, dtypes, selects, strict=False)]


def elementwise(instruction, function, reads, dtype, half=None):
    """The step that writes `function` of `reads` to the first operand, or to one half of it."""
    modifiers, target = instruction.modifiers, instruction.operands[0]
    if half is None:
        preserve = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[modifiers.get("dst_unused", "UNUSED_PAD")]
        write = write_vector(target, dtype, modifiers.get("dst_sel", "DWORD"), preserve)
    else:
        write = write_vector(target, dtype, f"WORD_{half}", True)
    if "row_mask" in modifiers:
        return with_dpp(modifiers, function, reads, write)
    return lambda wave: write(wave, function(*[read(wave) for read in reads]))


def _bits(x):
    """[lanes, 32], from the lowest."""
    return np.unpackbits(x.copy().view(U8).reshape(-1, 4), axis=1, bitorder="little")


def _extract(x, start, size):
    size = (size & 31).astype(I64)
    value = x.astype(I64) >> (start & 31) & (1 << size) - 1
    return value - (value << 1 & 1 << size) if x.dtype == I32 else value


def _permute_bytes(a, b, selectors):
    pool = np.zeros((64, 16), U8)
    pool.view(U32)[:, 0], pool.view(U32)[:, 1], pool[:, 13:] = b, a, 255
    if selectors.size == 1 and not selectors[0] & 0xF8F8F8F8:  # the usual case, and much quicker
        return np.ascontiguousarray(pool[:, selectors.view(U8)]).view(U32)[:, 0]
    pool[:, 8:12] = (pool[:, 1:8:2] >> 7) * 255
    chosen = np.minimum(selectors.copy().view(U8).reshape(-1, 4), 13)
    return np.ascontiguousarray(pool[LANE[:, None], chosen]).view(U32)[:, 0]


def _flushed(x):
    """The transcendental unit knows no subnormal numbers, whatever the mode."""
    return np.where(np.abs(x) < TINY, np.copysign(F32.type(0), x), x)


def _twice(function):
    return lambda a, b, c: function(function(a, b), c)


def _shift(function):
    return lambda n, a: function(a, n & a.dtype.itemsize * 8 - 1)


def _low_24(x):
    return x << 8 >> 8


def _wide(x):
    return x.astype(I64 if x.dtype == I32 else U64)


def _leading_zeros(x):
    return np.where(x, _bits(x)[:, ::-1].argmax(1), ONES_32)


def _count_below(start):
    below = ((1 << LANE.astype(U64)) - 1 >> start).astype(U32)
    return lambda mask, base: _bits(mask & below).sum(1, dtype=U32) + base


# By the name without its type, which the result and all operands have.
OPERATIONS = {
    **dict.fromkeys(["mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"], lambda a: a),
    "add": operator.add,
    "add3": _twice(operator.add),
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "mul_hi": lambda a, b: _wide(a) * b >> 32,
    **dict.fromkeys(["mad", "mad_legacy"], lambda a, b, c: a * b + c),
    **dict.fromkeys(["fma", "fmac", "fmaak", "fmamk"], fma),
    "max": np.fmax,
    "min": np.fmin,
    "max3": _twice(np.fmax),
    "min3": _twice(np.fmin),
    "med3": lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)),
    "maximum3": _twice(np.maximum),
    "minimum3": _twice(np.minimum),
    "and": operator.and_,
    "or": operator.or_,
    "or3": _twice(operator.or_),
    "xor": operator.xor,
    "xnor": lambda a, b: ~(a ^ b),
    "not": operator.invert,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "bfi": lambda a, b, c: a & b | ~a & c,
    "bfe": _extract,
    "bfrev": lambda a: np.packbits(_bits(a)[:, ::-1], axis=1, bitorder="little").copy().view(U32)[:, 0],
    "bcnt_u32": lambda a, b: _bits(a).sum(1, dtype=U32) + b,
    "ffbh": _leading_zeros,
    "ffbl": lambda a: np.where(a, _bits(a).argmax(1), ONES_32),
    "mbcnt_lo_u32": _count_below(0),
    "mbcnt_hi_u32": _count_below(32),
    "perm": _permute_bytes,
    "lshlrev": _shift(operator.lshift),
    "lshrrev": _shift(operator.rshift),
    "ashrrev": _shift(operator.rshift),
    "lshl_add": lambda a, n, c: (a << (n & 31)) + c,
    "add_lshl": lambda a, b, n: a + b << (n & 31),
    "lshl_or": lambda a, n, c: a << (n & 31) | c,
    "alignbit": lambda a, b, n: (a.astype(U64) << 32 | b) >> (n & 31),
    "trunc": np.trunc,
    "rndne": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "ldexp": lambda a, n: np.ldexp(a, n.view(I32)),
    **dict.fromkeys(["rcp", "rcp_iflag"], lambda a: _flushed(1 / _flushed(a))),
    "exp": lambda a: _flushed(np.exp2(a.astype(float)).astype(F32)),
    "log": lambda a: np.log2(_flushed(a).astype(float)),
    "sqrt": lambda a: np.sqrt(_flushed(a)),
    # `v_div_scale` scales nothing here, so the last step of the compiler's sequence does the whole division.
    "div_fmas": fma,
    "div_fixup": lambda _, denominator, numerator: numerator / denominator,
}
ON_24_BITS = {
    "mul": lambda a, b: _low_24(a) * _low_24(b),
    "mad": lambda a, b, c: _low_24(a) * _low_24(b) + c,
    "mul_hi": lambda a, b: _wide(_low_24(a)) * _low_24(b) >> 32,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
COMPARISONS |= {"u" if name == "o" else f"n{name}": lambda a, b, f=f: ~f(a, b) for name, f in COMPARISONS.items()}


@opcode(rf"v_{any_of(OPERATIONS)}_{any_of(TYPES)}", f"{SDWA} {DPP} clamp")
def _arithmetic(instruction, name, kind):
    target, *operands = instruction.operands
    function, dtype, dtypes = OPERATIONS[name], TYPES[kind], [TYPES[kind]] * 3
    if dtype.itemsize == 8 and "sh" in name:  # a shift's count has 32 bits
        dtypes[name == "lshl_add"] = I32 if dtype == I64 else U32
    if "clamp" in instruction.modifiers:
        require(kind in ("u32", "u16") and name in ("add", "sub"), instruction)
        function = lambda a, b: np.clip(OPERATIONS[name](a.astype(I64), b), 0, np.iinfo(dtype).max)
    reads = sources(instruction, operands + [target] * (name == "fmac"), dtypes)
    return elementwise(instruction, function, reads, dtype)


@opcode(rf"v_{any_of(ON_24_BITS)}_([ui]32)_[ui]24", f"{SDWA} {DPP}")
def _multiply_24_bits(instruction, name, kind):
    reads = sources(instruction, instruction.operands[1:], [TYPES[kind]] * 3)
    return elementwise(instruction, ON_24_BITS[name], reads, TYPES[kind])


@opcode(r"v_bitop3_(b16|b32)", "bitop3")
def _truth_table(instruction, kind):
    rows = [row for row in range(8) if instruction.modifiers.get("bitop3", 0) >> row & 1]

    def function(a, b, c):
        return sum(((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows), a & 0)

    reads = sources(instruction, instruction.operands[1:], [TYPES[kind]] * 3)
    return elementwise(instruction, function, reads, TYPES[kind], half=0 if kind == "b16" else None)


@opcode(r"v_cndmask_b32", f"{SDWA} {DPP}")
def _select(instruction):
    reads = [*sources(instruction, instruction.operands[1:3], [F32] * 2), read_mask(instruction.operands[3])]
    return elementwise(instruction, lambda a, b, chosen: np.where(chosen, b, a), reads, F32)


def _comparing(instruction, function, dtypes):
    """Inactive lanes give 0."""
    write, (a, b) = write_scalar(instruction.operands[0]), sources(instruction, instruction.operands[1:], dtypes)
    return lambda wave: write(wave, lanes_to_mask(function(a(wave), b(wave)) & wave.active))


@opcode(rf"v_cmp_{any_of(COMPARISONS)}_{any_of(TYPES)}", SDWA)
def _compare(instruction, name, kind):
    return _comparing(instruction, COMPARISONS[name], [TYPES[kind]] * 2)


@opcode(r"v_cmp_class_f32")
def _classify(instruction):
    def is_among(x, classes):
        """The bits are signalling NaN, quiet NaN, and then from minus to plus infinity."""
        size = np.select([np.isinf(x), np.abs(x) >= TINY, x != 0], [3, 2, 1], 0)
        bit = np.where(x != x, x.view(U32) >> 22 & 1, np.where(np.signbit(x), 5 - size, 6 + size))
        return (classes >> bit & 1).astype(bool)

    return _comparing(instruction, is_among, [F32, U32])


@opcode(r"v_(add|sub)([cb]?)(rev)?_co_u32", SDWA)
def _with_carry(instruction, name, carries_in, is_reversed):
    operands, function = instruction.operands, OPERATIONS[name]
    a, b = sources(instruction, operands[2:4], [U32] * 2)[:: -1 if is_reversed else 1]
    carry = read_mask(operands[4]) if carries_in else lambda wave: 0
    require(instruction.modifiers.get("dst_sel", "DWORD") == "DWORD", instruction)
    write, write_carry = write_vector(operands[0]), write_scalar(operands[1])

    def step(wave):
        write(wave, total := function(function(a(wave).astype(I64), b(wave)), carry(wave)))
        write_carry(wave, lanes_to_mask((total >> 32 != 0) & wave.active))

    return step


@opcode(r"v_(?:mad_([ui]64)_([ui]32)|div_scale_f32)")
def _with_unused_flag(instruction, wide, narrow):
    function = (lambda a, b, c: _wide(a) * b + c) if wide else (lambda a, b, c: a)
    wide, narrow, write_flag = TYPES[wide or "f32"], TYPES[narrow or "f32"], write_scalar(instruction.operands[1])
    compute = elementwise(
        instruction, function, sources(instruction, instruction.operands[2:], [narrow, narrow, wide]), wide
    )
    return lambda wave: compute(wave) or write_flag(wave, 0)


@opcode(r"v_pk_(add|mul|fma|mov)_[fb]32", "op_sel op_sel_hi neg_lo neg_hi")
def _on_pairs(instruction, name):
    """`op_sel` picks the register of each source pair that the low result uses, and `op_sel_hi` the high one's."""
    (target, *operands), modifiers = instruction.operands, instruction.modifiers

    def read(place, select, negate):
        text, pick = operands[place], modifiers.get(select, [int(select == "op_sel_hi")] * 3)[place]
        named = registers(text)
        require(named or not pick or text == "0", instruction)
        text = f"{named.file}{named.first + pick}" if named else text
        return read_vector(f"neg({text})" if modifiers.get(negate, [0] * 3)[place] else text, F32)

    if name == "mov":
        halves = [[read(place, "op_sel", "neg_lo")] for place in (0, 1)]
    else:
        choices = (("op_sel", "neg_lo"), ("op_sel_hi", "neg_hi"))
        halves = [[read(place, *choice) for place in range(len(operands))] for choice in choices]
    function, at = OPERATIONS[name], registers(target).first

    def step(wave):
        results = [function(*[read(wave) for read in reads]).astype(F32) for reads in halves]
        for half, result in enumerate(results):
            np.copyto(wave.v_float[at + half], result, where=wave.active)

    return step
