"""Drivers that launch each peer's own kernels in the order its engine does.

Each driver takes Experts, prepares the weights once, and returns f(x, ids, weights) -> output.
"""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
import triton
import triton.language as tl
import vllm_moe
from glue import quantize, silu_mul
from jit_peers import deep_gemm_grouped, humming_grouped, humming_indexed
from triton_kernels import matmul_ogs as ogs
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout
from vllm_scalar_type import scalar_types
from workload import Experts, Forward, Matrix, expert_map, nibbles

torch.ops.load_library(Path(__file__).with_name("moe_ops.so"))
vllm_moe._patch_legacy_routing_for_nonpow2_topk()


def vllm_triton(experts: Experts, tiles: dict[str, int] | None = None) -> Forward:
    """vLLM's fused_moe; `tiles` stands for a tuned config file, else its defaults apply."""
    model, fp8, mapping = experts.model, experts.format == "fp8", expert_map(experts.model)
    block = [128, 128] if fp8 else None

    def forward(x, ids, weights):
        config = tiles or vllm_moe.get_default_config(
            len(x),
            model.local_experts,
            model.intermediate,
            model.hidden,
            model.top_k,
            "fp8_w8a8" if fp8 else None,
            block,
        )
        plan = vllm_moe.moe_align_block_size(
            ids, config["BLOCK_SIZE_M"], model.experts, mapping, ignore_invalid_experts=True
        )

        def gemm(a, matrix, last):
            out = x.new_empty(len(x), model.top_k, matrix.values.shape[1])
            a, a_scale = quantize(a) if fp8 else (a, None)
            vllm_moe.invoke_fused_moe_triton_kernel(
                a,
                matrix.values,
                out,
                a_scale,
                matrix.scale,
                weights,
                *plan,
                last,
                1 if last else model.top_k,
                config,
                tl.bfloat16,
                fp8,
                False,
                False,
                False,
                False,
                block,
            )
            return out

        pairs = gemm(silu_mul(gemm(x, experts.gate_up, False), ids, model), experts.down, True)
        out = torch.empty_like(x)
        torch.ops._moe_C.moe_sum(pairs, out, ids, mapping)
        return out

    return forward


MARLIN_FORMATS = ("mxfp4", "nvfp4", "int4", "int4_g128")


def marlin_layout(matrix: Matrix, format: str) -> Matrix:
    order = vllm_moe.get_weight_perm(4).cuda()
    packed, scales = [], []
    for values, scale in zip(matrix.values, matrix.scale, strict=True):
        codes = nibbles(values).T
        k, n = codes.shape
        codes = vllm_moe.marlin_permute_weights(codes, k, n, order)
        packed.append((codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32))
        scale = scale.view(torch.float8_e8m0fnu) if format == "mxfp4" else scale
        scale = vllm_moe.marlin_permute_scales(scale.bfloat16().T, k, n, matrix.group_size)
        if format == "mxfp4":
            scale = vllm_moe.mxfp4_marlin_process_scales(scale)
        elif format == "nvfp4":
            scale, _ = vllm_moe.nvfp4_marlin_process_scales(scale, scale_factor=1.0)
        scales.append(scale.view(torch.uint8))
    matrix = matrix._replace(values=torch.stack(packed), scale=torch.stack(scales).view(scale.dtype))
    if format == "nvfp4":
        global_scale = vllm_moe.nvfp4_marlin_process_global_scale(matrix.global_scale, torch.bfloat16)
        return matrix._replace(global_scale=global_scale)
    return matrix


def vllm_marlin(experts: Experts) -> Forward:
    model, mapping = experts.model, expert_map(experts.model)
    gate_up, down = (marlin_layout(matrix, experts.format) for matrix in (experts.gate_up, experts.down))
    code_type = scalar_types.uint4b8 if experts.format.startswith("int4") else scalar_types.float4_e2m1f
    locks = torch.zeros(torch.cuda.get_device_properties().multi_processor_count * 4, dtype=torch.int32)

    def forward(x, ids, weights):
        # Sized by the true rows per expert, which suits it better than vLLM's own estimate.
        load = math.ceil(model.slots_sent(len(x)) / model.experts)
        block = next((size for size in (8, 16, 32, 48) if load / size < 0.9), 64)
        plan = vllm_moe.moe_align_block_size(ids, block, model.experts, mapping, ignore_invalid_experts=True)

        def gemm(a, matrix, width, last):
            return torch.ops._moe_C.moe_wna16_marlin_gemm(
                a,
                x.new_empty(ids.numel(), width),
                matrix.values,
                None,
                matrix.scale,
                None,
                matrix.global_scale,
                None,
                locks,
                *plan,
                weights,
                block,
                1 if last else model.top_k,
                last,
                code_type.id,
                len(a),
                width,
                a.shape[1],
                False,
                True,
                False,
                -1,
                -1,
                -1,
            )

        hidden = silu_mul(gemm(x, gate_up, 2 * model.intermediate, False), ids, model)
        pairs = gemm(hidden, down, model.hidden, True).view(len(x), model.top_k, -1)
        out = torch.empty_like(x)
        torch.ops._moe_C.moe_sum(pairs, out, ids, mapping)
        return out

    return forward


@triton.jit
def _interleaved_swiglu(tile):
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


def triton_kernels_layout(matrix: Matrix) -> tuple[object, ogs.PrecisionConfig]:
    if matrix.scale is None:
        return matrix.values.mT, ogs.PrecisionConfig()
    value_layout, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    values = convert_layout(wrap_torch_tensor(matrix.values.mT, dtype=FP4), value_layout, **value_options)
    scale = convert_layout(wrap_torch_tensor(matrix.scale.mT), scale_layout, **scale_options)
    return values, ogs.PrecisionConfig(weight_scale=scale)


def openai_triton_kernels(experts: Experts) -> Forward:
    """The gpt-oss kernels (matmul_ogs), as vLLM bundles and routes them."""
    model, mapping = experts.model, expert_map(experts.model)
    interleaved = Matrix(
        *(None if part is None else torch.stack(part.chunk(2, 1), 2).flatten(1, 2) for part in experts.gate_up)
    )
    gate_up, gate_up_precision = triton_kernels_layout(interleaved)
    down, down_precision = triton_kernels_layout(experts.down)
    swiglu = ogs.FusedActivation(ogs.FnSpecs("silu_mul", _interleaved_swiglu, ()), (), 2)
    ogs.update_opt_flags_constraints({"split_k": 1})

    def forward(x, ids, weights):
        routing, gather, scatter = vllm_moe.make_routing_data(mapping[ids], weights, model.local_experts)
        hidden = ogs.matmul_ogs(
            x, gate_up, None, routing, gather_indx=gather, precision_config=gate_up_precision, fused_activation=swiglu
        )
        return ogs.matmul_ogs(
            hidden, down, None, routing, scatter_indx=scatter, precision_config=down_precision, gammas=routing.gate_scal
        )

    return forward


def tiles(m: int, n: int, k: int, warps: int, stages: int, group: int = 1) -> dict[str, int]:
    return {
        "BLOCK_SIZE_M": m,
        "BLOCK_SIZE_N": n,
        "BLOCK_SIZE_K": k,
        "GROUP_SIZE_M": group,
        "num_warps": warps,
        "num_stages": stages,
    }


VLLM_TILES = {
    "bf16": [None, tiles(16, 64, 256, 4, 3), tiles(64, 128, 128, 4, 3), tiles(128, 256, 64, 8, 4, 16)],
    "fp8": [
        None,
        tiles(16, 128, 128, 4, 4),
        tiles(64, 128, 128, 4, 4, 16),
        tiles(128, 128, 128, 8, 4, 16),
        tiles(64, 256, 128, 8, 4, 16),
    ],
}


PEERS = {  # the formats that each runs, and its variants
    "vllm-triton": (
        ("bf16", "fp8"),
        lambda experts: [vllm_triton(experts, each) for each in VLLM_TILES[experts.format]],
    ),
    "deepgemm": (("bf16", "fp8"), lambda experts: [deep_gemm_grouped(experts, alignment) for alignment in (128, 64)]),
    "vllm-marlin": (MARLIN_FORMATS, lambda experts: [vllm_marlin(experts)]),
    "humming": (("mxfp4",), lambda experts: [humming_indexed(experts), humming_grouped(experts)]),
    "triton_kernels": (("bf16", "mxfp4"), lambda experts: [openai_triton_kernels(experts)]),
}


def peers(experts: Experts, names: Iterable[str] = PEERS) -> dict[str, list[Forward]]:
    """Those that run the format. A peer's time is that of its fastest variant."""
    named = {name: PEERS[name] for name in names}
    return {name: variants(experts) for name, (formats, variants) in named.items() if experts.format in formats}
