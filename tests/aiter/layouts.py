"""AITER's shuffles, as formulas for where each element goes, and its ways of rounding activations."""

from functools import cache

import torch

from tests.reference import E2M1

E8M0 = torch.float8_e8m0fnu


@cache
def weight_offsets(rows, columns, itemsize, interleaved=False):
    r, c, run = _stored_rows(rows, interleaved), torch.arange(columns), 16 // itemsize
    return r // 16 * 16 * columns + c // run * 16 * run + r % 16 * run + c % run


@cache
def scale_offsets(rows, columns, interleaved=False):
    r, c = _stored_rows(rows, interleaved), torch.arange(columns)
    return r // 32 * 32 * columns + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16


def _stored_rows(rows, interleaved):
    row = torch.arange(rows)[:, None]
    is_up, within = row // (rows // 2), row % (rows // 2)
    return within // 16 * 32 + is_up * 16 + within % 16 if interleaved else row


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16}[tensor.itemsize])


def shuffle_weight(x, layout=(16, 16), interleaved=False):
    experts, rows, columns = x.shape
    assert layout == (16, 16) and x.is_contiguous() and rows % 16 == 0 and columns % 32 == 0
    shuffled = bits(x).new_empty(experts, rows * columns)
    shuffled[:, weight_offsets(rows, columns, x.itemsize, interleaved).flatten()] = bits(x).flatten(1)
    shuffled = shuffled.view(x.shape).view(x.dtype)
    shuffled.is_shuffled, shuffled.gate_up_interleave = True, interleaved
    return shuffled


def shuffle_weight_a16w4(src, lanes, gate_up):
    assert src.shape[2] % 64 == 0
    return shuffle_weight(src, (lanes, 16), gate_up)


def shuffle_scale(src, experts_cnt=None, is_guinterleave=False, gate_up=False):
    assert src.itemsize == 1 and len(src) % 256 == 0 and src.shape[1] % 8 == 0, "its padding would be uninitialised"
    each = bits(src).view(experts_cnt if is_guinterleave else 1, -1, src.shape[1])
    shuffled = each.new_empty(len(each), each[0].numel())
    shuffled[:, scale_offsets(*each.shape[1:], is_guinterleave and gate_up).flatten()] = each.flatten(1)
    return shuffled.view(src.shape).view(src.dtype)


def from_fp4(codes, scale):
    codes = bits(codes).long()
    values = torch.tensor(E2M1)[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    return values * bits(scale).view(E8M0).float().repeat_interleave(32, 1)


def through_mx(x, dtype):
    """The scale is rounded up, so nothing is clipped, and a tie goes to the even code."""
    blocks, is_fp4 = x.unflatten(1, (-1, 32)), dtype == torch.float4_e2m1fn_x2
    scale = torch.exp2(torch.log2(blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / (6 if is_fp4 else 448)).ceil())
    if not is_fp4:
        return ((blocks / scale).to(dtype).float() * scale).flatten(1)
    size = blocks.abs() / scale
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step * scale * blocks.sign()).flatten(1)


def through_fp8(x, dtype, block):
    blocks = x.unflatten(1, (-1, block))
    scale = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / torch.finfo(dtype).max
    return ((blocks / scale).to(dtype).float() * scale).flatten(1)
