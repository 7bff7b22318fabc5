"""Number formats, and lane masks."""

import numpy as np

U8, U16, U32, U64, I16, I32, I64, F16, F32, F64 = map(
    np.dtype, ("u1", "u2", "u4", "u8", "i2", "i4", "i8", "f2", "f4", "f8")
)
TYPES = {"b16": U16, "u16": U16, "i16": I16, "f16": F16, "b32": U32, "u32": U32, "i32": I32, "f32": F32}
TYPES |= {"b64": U64, "u64": U64, "i64": I64}
ONES_32, ONES_64 = 2**32 - 1, 2**64 - 1
LANE = np.arange(64)
FP4 = np.array([sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


class Fp8:
    """E4M3. The same mnemonics mean FNUZ on gfx942 and OCP on gfx950."""

    def __init__(self, fnuz):
        self._fnuz, self._least_exponent, self._largest_code = (True, -7, 127) if fnuz else (False, -6, 126)
        code = np.arange(256)
        exponent, mantissa = code >> 3 & 15, code & 7
        steps = np.where(exponent, (8 + mantissa) << np.maximum(exponent - 1, 0), mantissa)
        self.values = (steps * 2.0 ** (self._least_exponent - 3) * np.where(code & 128, -1, 1)).astype(F32)
        self.values[[128] if fnuz else [127, 255]] = np.nan

    def encode(self, x, saturate):
        size = np.nan_to_num(np.abs(x.astype(F64)), posinf=0)
        exponent = np.maximum(np.frexp(size)[1] - 1, self._least_exponent)
        code = np.where(size > 0, (exponent - self._least_exponent) * 8 + np.rint(size / 2.0 ** (exponent - 3)), 0)
        is_nan = ~np.isfinite(x) | (code > self._largest_code) & (not saturate)
        code, sign = np.minimum(code, self._largest_code).astype(U32), np.signbit(x).astype(U32) << 7
        if self._fnuz:
            return np.where(is_nan, 128, np.where(code, code | sign, 0)).astype(U32)
        return np.where(is_nan, 127, code).astype(U32) | sign


def to_bf16(x):
    bits = x.astype(F32).view(U32)
    return np.where(x != x, bits >> 16 | 64, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(U32)


def from_bf16(bits):
    return (bits.astype(U32) << 16).view(F32)


def to_f16(x):
    return x.astype(F16).view(U16).astype(U32)


def fma(a, b, c):
    return a.astype(F64) * b + c


def signed(x, bits=32):
    sign = 1 << bits - 1
    return (x & 2 * sign - 1 ^ sign) - sign


def mask_to_lanes(mask):
    return np.unpackbits(np.frombuffer(mask.to_bytes(8, "little"), U8), bitorder="little").view(bool)


def lanes_to_mask(flags):
    packed = np.packbits(flags if flags.size == 64 else flags.repeat(64), bitorder="little")
    return int.from_bytes(packed.tobytes(), "little")
