"""What runs between the peers' GEMMs.

vLLM's activation and FP8 quantization live in a library too large to stage, so small Triton kernels take their place.
"""

import torch
import triton
import triton.language as tl
import vllm_moe
from workload import Model


@triton.jit
def _silu_mul(src, dst, ids, local_experts, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(ids + row) < local_experts:
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        gate = tl.load(src + row * 2 * width + columns, columns < width).to(tl.float32)
        up = tl.load(src + (row * 2 + 1) * width + columns, columns < width).to(tl.float32)
        tl.store(dst + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _silu_mul_until(src, dst, end, width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), tl.load(end), tl.num_programs(0)):
        at = row.to(tl.int64) * width
        gate = tl.load(src + 2 * at + columns, columns < width).to(tl.float32)
        up = tl.load(src + 2 * at + width + columns, columns < width).to(tl.float32)
        tl.store(dst + at + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _quantize_groups(src, dst, scales, count):
    groups = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    offsets = groups[:, None] * 128 + tl.arange(0, 128)
    x = tl.load(src + offsets, groups[:, None] < count).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
    tl.store(dst + offsets, x / scale[:, None], groups[:, None] < count)
    tl.store(scales + groups, scale, groups < count)


def silu_mul(gate_up: torch.Tensor, ids: torch.Tensor, model: Model) -> torch.Tensor:
    out = gate_up.new_empty(ids.numel(), model.intermediate)
    grid = (ids.numel(), triton.cdiv(model.intermediate, 1024))
    _silu_mul[grid](gate_up, out, ids, model.local_experts, model.intermediate, 1024)
    return out


def silu_mul_sorted(gate_up: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """For rows sorted by expert, up to the last expert's end."""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    _silu_mul_until[(min(len(out), 2048), triton.cdiv(width, 1024))](gate_up, out, ends[-1:], width, 1024)
    return out


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = torch.empty(len(x), x.shape[1] // 128)
    _quantize_groups[(triton.cdiv(scales.numel(), 32),)](x, values, scales, scales.numel())
    return values, scales


def scatter(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    ids: torch.Tensor,
    mapping: torch.Tensor,
    ends: torch.Tensor,
    alignment: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A copy of each row for each of its local slots, sorted by expert; their scales; and where each slot went.

    It writes where each expert's rows end to `ends`.
    """
    size = 128 * triton.cdiv(ids.numel() + min(ids.numel(), len(ends)) * (alignment - 1), 128)
    scale = torch.empty(len(x), 1) if scale is None else scale  # vLLM's kernel wants one
    rows, scales, position = x.new_empty(size, x.shape[1]), torch.empty(size, scale.shape[1]), torch.empty_like(ids)
    counts, starts = vllm_moe.count_expert_num_tokens(ids, len(ends), mapping), torch.empty_like(ends)
    outputs, block = (rows, scales, ends, position), x.shape[1] // scale.shape[1]
    vllm_moe.ep_scatter(x, scale, ids, counts, mapping, starts, *outputs, alignment, block, use_psum_layout=True)
    return rows, scales, position


def gather(
    pairs: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, position: torch.Tensor, mapping: torch.Tensor
) -> torch.Tensor:
    """Each row's weighted sum over its local slots."""
    out = pairs.new_empty(len(ids), pairs.shape[1])
    vllm_moe.ep_gather(pairs, ids, weights, position, mapping, out)
    return out
