"""How each exporter stores an INT4 matrix, and turning that into ours."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rtp_llm_mori.formats.base import Matrix
from rtp_llm_mori.formats.int4 import GROUP_SIZES, SYMMETRIC_ZERO, pack_nibbles, unpack_nibbles
from rtp_llm_mori.utils.intmath import cdiv

WHOLE_ROW = -1  # as a group size


@dataclass(frozen=True)
class Int4Layout:
    """All put eight nibbles in an int32, and pack zero points along the outputs."""

    transposed: bool = False  # tensors are [inputs, outputs]
    packs_outputs: bool = False  # a word of codes holds eight outputs, not eight inputs
    evens_first: bool = False  # a word holds elements 0, 2, 4, 6, 1, 3, 5, 7
    signed: bool = False  # nibbles are two's complement, not offset by 8
    zero_offset: int = 0  # zero points are stored less this

    def columns(self, words: Tensor) -> int:
        return words.shape[not self.transposed] * (1 if self.packs_outputs else 8)

    def read(self, words: Tensor, scale: Tensor, zero: Tensor | None, group_size: int) -> Matrix:
        """One matrix. `group_size` is any multiple of 32, or `WHOLE_ROW`."""
        columns = self.columns(words)
        if self.transposed:
            words, scale, zero = words.T, scale.T, None if zero is None else zero.T
        if self.packs_outputs:
            words = pack_nibbles(self._unpack_rows(words))
        if zero is not None and zero.dtype == torch.int8:  # early compressed-tensors left them unpacked
            zero = (zero + SYMMETRIC_ZERO).byte()
        elif zero is not None:
            zero = self._unpack_rows(zero)[: len(words)] + self.zero_offset & 15
        groups = (len(words), 1 if group_size == WHOLE_ROW else cdiv(columns, group_size))
        if scale.shape != groups or (zero is not None and zero.shape != groups):
            raise ValueError(f"its scales or zero points do not fit groups of {group_size}")
        size = runnable_group_size(group_size)
        group = torch.arange(0, columns, size) // (columns if group_size == WHOLE_ROW else group_size)
        return Matrix(words.contiguous(), scale[:, group], None if zero is None else zero[:, group])

    def _unpack_rows(self, words: Tensor) -> Tensor:
        nibbles = unpack_nibbles(words.T)
        if self.evens_first:
            nibbles = nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1)
        return (nibbles ^ SYMMETRIC_ZERO if self.signed else nibbles).T


def runnable_group_size(group_size: int) -> int:
    """Larger groups are run as several that share a scale."""
    if group_size != WHOLE_ROW and (group_size < 1 or group_size % GROUP_SIZES[0]):
        raise ValueError(f"the checkpoint's group_size is {group_size}; INT4 groups must be multiples of 32")
    return math.gcd(max(group_size, 0), GROUP_SIZES[-1])


COMPRESSED_TENSORS = Int4Layout()
GPTQ = Int4Layout(transposed=True, zero_offset=1)
GPTQ_V2 = Int4Layout(transposed=True)
AWQ = Int4Layout(transposed=True, packs_outputs=True, evens_first=True)  # Quark's too, but for the order and the sign
