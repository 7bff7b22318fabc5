"""Random layers and batches, and the right answer in float64, written apart from the product's arithmetic."""

import math

import torch
import torch.nn.functional as F

from rtp_llm_mori import ExpertWeights
from rtp_llm_mori.formats import DENSE_FORMATS, FORMATS_BY_NAME
from rtp_llm_mori.measure.reference import RandomLayer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMATS = (*DTYPES, "mxfp4", "fp8_block", "fp8_channel")
E2M1 = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def activation_dtype(format):
    return DTYPES.get(format, torch.bfloat16)


def tolerance(format):
    """For `row_error`. FP8 executors may quantise activations."""
    return {"fp32": 1e-5, "fp16": 4e-3, "fp8_block": 1e-1, "fp8_channel": 1e-1}.get(format, 2e-2)


def random_weights(config, format="bf16", bias=False, seed=0):
    """All of a layer's experts, on the CPU."""
    return RandomLayer(config, FORMATS_BY_NAME[format], bias=bias, seed=seed).weights(range(config.expert_num))


def shard(weights, experts, device="cpu"):
    span = slice(experts[0], experts[-1] + 1) if len(experts) else slice(0)
    return ExpertWeights(**{name: part[span].to(device) for name, part in weights.tensors().items()})


def random_batch(config, tokens, dtype=torch.bfloat16, seed=0, device="cpu"):
    """Tokens, weights and ids, with repeated and negative ids among them."""
    return RandomLayer(config, DENSE_FORMATS[dtype], torch.device(device)).batch(tokens, seed)


def dense(weights, name, expert, gated=True):
    values, scale = getattr(weights, name)[expert], getattr(weights, f"{name}_scale")
    if scale is None:
        return values.double()
    scale = scale[expert].double()
    if values.dtype == torch.int32:
        codes = (values[..., None] >> torch.arange(0, 32, 4, device=values.device) & 15).flatten(1)
        group = torch.arange(codes.shape[1], device=values.device) // weights.format.group_size
        zero = getattr(weights, f"{name}_zero")
        return (codes - (8 if zero is None else zero[expert][:, group])) * scale[:, group]
    if values.dtype == torch.uint8:
        codes = torch.stack([values & 15, values >> 4], -1).flatten(1).long()
        if (overall := getattr(weights, f"{name}_global_scale")) is not None:
            scale *= overall[expert].repeat_interleave(len(values) // overall.shape[1])[:, None]
            return scale.new_tensor(E2M1)[codes] * scale.repeat_interleave(16, 1)
        return scale.new_tensor(E2M1)[codes] * torch.exp2(scale - 127).repeat_interleave(32, 1)
    if len(scale) == len(values):
        return values.double() * scale.view(len(values), -1)
    halves = 2 if name == "gate_up" and gated else 1
    blocks = scale.repeat_interleave(128, 0).repeat_interleave(128, 1).unflatten(0, (halves, -1))
    return values.double() * blocks[:, : len(values) // halves, : values.shape[1]].flatten(0, 1)


def gated(config, gate, up):
    limit = config.swiglu_limit or (7 if config.activation == "gpt_oss" else math.inf)
    if config.activation == "silu_then_clamp":
        return (gate * gate.sigmoid()).clamp(max=limit) * up.clamp(-limit, limit)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if config.activation == "situ":
        beta, linear_beta = config.situ_beta, config.situ_linear_beta
        up = linear_beta * torch.tanh(up / linear_beta) if linear_beta else up
        return (beta * torch.tanh(gate / beta) if beta else gate) * gate.sigmoid() * up
    if config.activation == "relu2":
        return gate.relu() * up.relu()
    if config.activation == "gpt_oss":
        return gate * torch.sigmoid(config.swiglu_alpha * gate) * (up + 1)
    if config.activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    return getattr(F, config.activation)(gate) * up


def reference(config, weights, x, topk_weights, topk_ids, first_expert=0):
    """The sum over the experts in `weights`, whose global ids start at `first_expert`."""
    out, has_gate = torch.zeros_like(x, dtype=torch.float64), config.activation != "relu2"
    for expert in range(len(weights.gate_up)):
        rows, slots = (topk_ids == first_expert + expert).nonzero(as_tuple=True)
        if not len(rows):
            continue
        before, after = topk_weights[rows, slots, None], 1
        before, after = (before, after) if config.weight_on_input else (after, before)
        gate_up = x[rows].double() * before @ dense(weights, "gate_up", expert, has_gate).T
        if weights.gate_up_bias is not None:
            gate_up += weights.gate_up_bias[expert]
        y = gated(config, *(gate_up.chunk(2, 1) if has_gate else [gate_up] * 2)) @ dense(weights, "down", expert).T
        if weights.down_bias is not None:
            y += weights.down_bias[expert]
        out.index_add_(0, rows, y * after)
    return out


def row_error(out, expected):
    """The worst row's error, relative to that row. NaN, which fails any comparison, if `out` holds one."""
    assert out.shape == expected.shape
    errors = (out.to(expected) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.max().item() if len(out) else 0.0
