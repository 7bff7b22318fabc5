"""Drivers for the peers that compile CUDA on first use, DeepGEMM and Humming, launched as vLLM launches them."""

import functools
import json
import math
import sys
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import vllm_moe
from glue import gather, quantize, scatter, silu_mul, silu_mul_sorted
from workload import Experts, Forward, Matrix, Model, expert_map


@functools.cache
def unpack() -> None:
    """Make them importable. The folder is always the same, so that their compiled kernels are found again."""
    folder = Path(__file__).resolve().with_name("unpacked")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            with tarfile.open(folder.with_name("jit_peers.tar.xz")) as archive:
                archive.extractall(fresh := Path(scratch, folder.name), filter="data")
            with suppress(OSError):  # another process was first
                fresh.rename(folder)
    sys.path.append(str(folder))


def deep_gemm_grouped(experts: Experts, alignment: int) -> Forward:
    """Each expert's rows start at a multiple of `alignment`."""
    unpack()
    import deep_gemm

    deep_gemm.set_pdl(True)
    model, mapping, fp8 = experts.model, expert_map(experts.model), experts.format == "fp8"

    def forward(x, ids, weights):
        deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
        ends = torch.empty(model.local_experts, dtype=torch.int32)
        values, scale = quantize(x) if fp8 else (x, None)
        rows, scales, position = scatter(values, scale, ids, mapping, ends, alignment)

        def gemm(a, matrix):
            out = x.new_empty(len(rows), matrix.values.shape[1])
            if fp8:
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                    a, matrix[:2], out, ends, disable_ue8m0_cast=True, use_psum_layout=True
                )
            else:
                deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, matrix.values, out, ends, use_psum_layout=True)
            return out

        if fp8:
            inner = vllm_moe.silu_mul_per_token_group_quant_fp8_colmajor(
                gemm((rows, scales), experts.gate_up), use_ue8m0=False, expert_ends=ends, expert_alignment=alignment
            )
        else:
            inner = silu_mul_sorted(gemm(rows, experts.gate_up), ends)
        return gather(gemm(inner, experts.down), ids, weights, position, mapping)

    return forward


def humming_gemm(matrix: Matrix, gemm_type: str) -> tuple[Callable[..., torch.Tensor], list]:
    """The GEMM, and Humming's table of its tiles by the number of pairs."""
    unpack()
    from humming.config import GemmType
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    count, rows, packed = matrix.values.shape
    layer = HummingLayer(rows, 2 * packed, {"quant_method": "mxfp4"}, num_experts=count, torch_dtype=torch.bfloat16)
    layer.load_from_tensors({"weight": matrix.values, "weight_scale": matrix.scale})
    layer.transform()
    table = get_heuristics_config(layer.humming_config, gemm_type=GemmType(gemm_type))
    options = {"compute_config": json.dumps({"gemm_type": gemm_type}), "tuning_config": json.dumps(table)}
    return functools.partial(layer, **options), table


def local_pairs(model: Model, rows: int) -> int:
    """The true load, which suits Humming's tables better than vLLM's own estimate."""
    return math.ceil(model.slots_sent(rows) / model.ep_size)


def humming_indexed(experts: Experts) -> Forward:
    """Its GEMMs find their rows through sorted ids."""
    model, mapping = experts.model, expert_map(experts.model)
    gate_up, down = (humming_gemm(matrix, "indexed") for matrix in (experts.gate_up, experts.down))
    in_order = torch.arange(2**22, dtype=torch.int32)

    def forward(x, ids, weights):
        pairs = local_pairs(model, len(x))

        @functools.cache  # the two GEMMs share it if their tiles are equally high
        def plan(block):
            parts = vllm_moe.moe_align_block_size(ids, block, model.experts, mapping, ignore_invalid_experts=True)
            return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), parts, strict=True))

        def gemm(a, layer, table, width, top_k):
            sorted_slots = plan(next(tile["block_shape"][0] for low, high, tile in table if low < pairs <= high))
            return layer(a, outputs=x.new_empty(ids.numel(), width), top_k=top_k, valid_shape_m=pairs, **sorted_slots)

        inner = silu_mul(gemm(x, *gate_up, 2 * model.intermediate, model.top_k), ids, model)
        return gather(gemm(inner, *down, model.hidden, 1), ids, weights, in_order[: ids.numel()].view_as(ids), mapping)

    return forward


def humming_grouped(experts: Experts) -> Forward:
    """Its GEMMs read rows that were copied into the experts' order."""
    model, mapping = experts.model, expert_map(experts.model)
    gate_up, down = (humming_gemm(matrix, "grouped_contiguous")[0] for matrix in (experts.gate_up, experts.down))
    offsets = torch.zeros(model.local_experts + 1, dtype=torch.int32)

    def forward(x, ids, weights):
        rows, _, position = scatter(x, None, ids, mapping, offsets[1:], 1)
        layout = {"expert_layout": offsets, "valid_shape_m": local_pairs(model, len(x))}
        inner = silu_mul_sorted(gate_up(rows, **layout), offsets)
        return gather(down(inner, **layout), ids, weights, position, mapping)

    return forward
