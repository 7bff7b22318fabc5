"""AITER's fused MoE on the CPU. It raises wherever the real one would be silently wrong.

It undoes the shuffles, quantises activations, rounds after each expert as an atomic sum does, and
leaves NaN in the rows past the count.
"""

import csv
import enum
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F

from tests.reference import E2M1

ActivationType = enum.Enum("ActivationType", {"No": -1, "Silu": 0, "Gelu": 1, "Swiglu": 2})
QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0)
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
INNER_MULTIPLE = {QuantType.No: 128, QuantType.per_Token: 256, QuantType.per_1x128: 128, QuantType.per_1x32: 256}


@cache
def weight_offsets(rows, columns, itemsize):
    r, c, run = torch.arange(rows)[:, None], torch.arange(columns), 16 // itemsize
    return r // 16 * 16 * columns + c // run * 16 * run + r % 16 * run + c % run


@cache
def scale_offsets(rows, columns):
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    return r // 32 * 32 * columns + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16}[tensor.itemsize])


def shuffle_weight(x, layout=(16, 16)):
    experts, rows, columns = x.shape
    assert layout == (16, 16) and x.is_contiguous() and rows % 16 == 0 and columns % 32 == 0
    shuffled = bits(x).new_empty(experts, rows * columns)
    shuffled[:, weight_offsets(rows, columns, x.itemsize).flatten()] = bits(x).flatten(1)
    shuffled = shuffled.view(x.shape).view(x.dtype)
    shuffled.is_shuffled = True
    return shuffled


def e8m0_shuffle(scale):
    rows, columns = scale.shape
    assert scale.itemsize == 1 and rows % 256 == 0 and columns % 8 == 0, "its padding would be uninitialised"
    shuffled = bits(scale).new_empty(rows * columns)
    shuffled[scale_offsets(rows, columns)] = bits(scale)
    return shuffled.view(scale.shape).view(scale.dtype)


def from_fp4(codes, scale):
    codes = bits(codes).long()
    values = torch.tensor(E2M1)[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    return values * bits(scale).view(E8M0).float().repeat_interleave(32, 1)


def through_fp4(x):
    """The scale is rounded up, so nothing is clipped, and a tie goes to the even code."""
    blocks = x.unflatten(1, (-1, 32))
    scale = torch.exp2(torch.log2(blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / 6).ceil())
    size = blocks.abs() / scale
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step * scale * blocks.sign()).flatten(1)


@dataclass
class Double:
    arch: str = "gfx950"
    version: str = "0.1.20.post1"
    has_flydsl: bool = True
    tuned_rows: tuple[dict, ...] = ()
    calls: list = field(default_factory=list)  # the hidden states and ids of each

    def modules(self):
        """What to put in `sys.modules`."""
        self._table = tempfile.TemporaryFile("w+", newline="")  # noqa: SIM115 (nameless, so nothing is left behind)
        writer = csv.DictWriter(self._table, dict.fromkeys(name for row in self.tuned_rows for name in row))
        writer.writeheader()
        writer.writerows(self.tuned_rows)
        self._table.flush()
        contents = {
            "aiter": {"ActivationType": ActivationType, "QuantType": QuantType},
            "aiter._version": {"__version__": self.version},
            "aiter.ops.shuffle": {"shuffle_weight": shuffle_weight},
            "aiter.utility.fp4_utils": {"e8m0_shuffle": e8m0_shuffle},
            "aiter.fused_moe": {
                "fused_moe": self.fused_moe,
                "is_flydsl_available": lambda: self.has_flydsl,
                "AITER_CONFIGS": SimpleNamespace(AITER_CONFIG_FMOE_FILE=f"/dev/fd/{self._table.fileno()}"),
            },
        }
        modules = {name: ModuleType(name) for name in contents}
        for name, module in modules.items():
            vars(module).update(contents[name])
        return modules

    def install(self):
        """For the rest of the process."""
        sys.modules.update(self.modules())

    def fused_moe(
        self, hidden_states, w1, w2, topk_weight, topk_ids, *,
        expert_mask, activation, quant_type, w1_scale, w2_scale, a1_scale, num_local_tokens, dtype,
    ):  # fmt: skip
        self.calls.append((hidden_states, topk_ids))
        given = (hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, w1_scale, w2_scale, a1_scale)
        assert all(part.is_contiguous() for part in given if part is not None)
        assert hidden_states.data_ptr() % 16 == 0 and w1.is_shuffled and w2.is_shuffled
        device = hidden_states.device
        hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, w1_scale, w2_scale, a1_scale = map(_on_cpu, given)
        assert activation is ActivationType.Silu and dtype == torch.bfloat16
        rows, (experts, hidden, _) = len(hidden_states), w2.shape
        assert 0 < rows < 2**24 and hidden % 256 == 0 and w1.shape[1] % (2 * INNER_MULTIPLE[quant_type]) == 0
        assert num_local_tokens.dtype == torch.int32 and num_local_tokens.shape == (1,)
        live = int(num_local_tokens)
        assert 0 < live <= rows, "the sorter would write out of bounds"
        local = self._local_ids(topk_ids, topk_weight, expert_mask, rows, experts)[:live]
        assert quant_type is not QuantType.per_1x32 or (topk_weight[:live][local >= 0] != 0).all(), "it clears the row"

        x = self._input(hidden_states, a1_scale, quant_type, live, hidden)
        out = torch.full((rows, hidden), torch.nan, dtype=dtype)
        out[:live] = 0
        for expert in local[local >= 0].unique().tolist():
            row, slot = (local == expert).nonzero(as_tuple=True)
            assert len(row) == len(row.unique()), "the sorter has one cell for each row and expert"
            gate, up = _product(x[row], self._matrix(w1, w1_scale, quant_type, expert)).chunk(2, 1)
            inner = self._quantized((F.silu(gate) * up).to(dtype).float(), quant_type)
            result = _product(inner, self._matrix(w2, w2_scale, quant_type, expert))
            out[row] += (result * topk_weight[row, slot, None]).to(dtype)
        return out.to(device)

    def _local_ids(self, ids, weights, mask, rows, experts):
        assert ids.dtype == mask.dtype == torch.int32 and weights.dtype == torch.float32
        assert ids.shape == weights.shape and len(ids) == rows and 2 <= ids.shape[1] < 256
        assert set(mask.tolist()) <= {0, 1} and mask.sum() == experts
        assert ids.min() >= 0 and ids.max() < len(mask), "even rows past the count are looked up in the mask"
        local = torch.where(mask == 1, mask.cumsum(0) - 1, -1)[ids]
        assert (local[:, -1] < 0).all(), "kernels are chosen on the understanding that the last column is a dummy"
        return local

    def _input(self, x, scale, quant_type, live, hidden):
        if scale is None:
            assert x.dtype == torch.bfloat16 and x.shape[1] == hidden
            return self._quantized(x[:live].float(), quant_type)
        if quant_type is QuantType.per_1x32:
            assert self.has_flydsl, "small batches would cast the codes and drop the scales"
            assert (x.dtype, scale.dtype, scale.shape) == (FP4, E8M0, (len(x), hidden // 32))
            return from_fp4(x[:live], scale[:live])
        block = {QuantType.per_Token: hidden, QuantType.per_1x128: 128}[quant_type]
        assert (x.dtype, scale.dtype, scale.shape) == (FP8[self.arch], torch.float32, (len(x), hidden // block))
        return x[:live].float() * scale[:live].repeat_interleave(block, 1)

    def _quantized(self, x, quant_type):
        if quant_type is QuantType.No:
            return x
        if quant_type is QuantType.per_1x32:
            return through_fp4(x)
        blocks = x.unflatten(1, (-1, 128 if quant_type is QuantType.per_1x128 else x.shape[1]))
        scale = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8[self.arch]).max
        return ((blocks / scale).to(FP8[self.arch]).float() * scale).flatten(1)

    def _matrix(self, weights, scale, quant_type, expert):
        experts, rows, columns = weights.shape
        values = bits(weights)[expert].take(weight_offsets(rows, columns, weights.itemsize)).view(weights.dtype)
        if quant_type is QuantType.No:
            assert weights.dtype == torch.bfloat16 and scale is None
            return values.float()
        if quant_type is QuantType.per_1x32:
            assert self.arch == "gfx950" and weights.dtype == FP4
            assert scale.itemsize == 1 and scale.shape == (experts * rows, columns // 16)
            return from_fp4(values, bits(scale).take(scale_offsets(*scale.shape)[expert * rows :][:rows]))
        assert weights.dtype == FP8[self.arch] and scale.dtype == torch.float32
        if quant_type is QuantType.per_Token:
            assert scale.shape == (experts, rows, 1)
            return values.float() * scale[expert]
        assert scale.shape == (experts, rows // 128, columns // 128)
        return values.float() * scale[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)


def _on_cpu(part):
    return part if part is None or part.is_cpu else part.view(torch.uint8).cpu().view(part.dtype)


def _product(x, matrix):
    """In float64, so that a row's result does not depend on how many others there are."""
    return (x.double() @ matrix.double().T).float()
