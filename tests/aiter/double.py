"""AITER's fused MoE on the CPU. It raises wherever the real one would be silently wrong.

It undoes the shuffles, quantises activations, rounds after each expert as an atomic sum does, and
leaves NaN in the rows past the count.
"""

import enum
import inspect
import math
import sys
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.aiter import layouts
from tests.aiter.layouts import E8M0, bits, from_fp4, scale_offsets, weight_offsets
from tests.aiter.releases import FP4, RELEASES, Metadata, untuned

ActivationType = enum.Enum("ActivationType", {"No": -1, "Silu": 0, "Gelu": 1, "Swiglu": 2, "Situv2": 3})
QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0)
FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
INNER_MULTIPLE = {QuantType.No: 128, QuantType.per_Token: 256, QuantType.per_1x128: 128, QuantType.per_1x32: 256}

TENSORS = ("hidden_states", "w1", "w2", "topk_weight", "topk_ids")
OPTIONS = ("expert_mask", "activation", "quant_type", "w1_scale", "w2_scale", "a1_scale", "num_local_tokens", "dtype")
DEFAULTS = {"bias1": None, "bias2": None, "swiglu_limit": None, "gate_mode": "separated"}
STEERING = {"_q_dtype_a": None, "_metadata_transform": None}
QUESTION = "token model_dim inter_dim expert topk dtype q_dtype_a q_dtype_w q_type use_g1u1 activation".split()  # noqa: SIM905
FACTS = {"doweight_stage1": False, "hidden_pad": 0, "intermediate_pad": 0, "gate_mode": "separated", "is_ep": False}


class Call(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    kernels: Metadata
    token_dtype: torch.dtype
    output: torch.Tensor | None


@dataclass
class Double:
    arch: str = "gfx950"
    release: str = "0.1.20"
    version: str | None = None  # what it calls itself, if not as the release does
    tuned: dict = field(default_factory=dict)  # kernels by (tokens, experts, top-k), where None is any number
    calls: list = field(default_factory=list)
    compiled: set = field(default_factory=set)

    def modules(self):
        """What to put in `sys.modules`."""
        release = RELEASES[self.release]
        optional = DEFAULTS | ({"output": None} if release.takes_output else {})
        moe = {"fused_moe": self._entry(optional, enum.Enum), "get_2stage_cfgs": self._chooser()}
        if release.steerable:
            moe["_fused_moe_impl"] = self._entry(optional | STEERING, int)
        contents = {
            "aiter": {"ActivationType": ActivationType, "QuantType": QuantType},
            "aiter._version": {"__version__": self.version or release.version},
            "aiter.ops.shuffle": {name: each for name, each in vars(layouts).items() if name.startswith("shuffle")},
            "aiter.fused_moe": moe,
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
        bias1, bias2, swiglu_limit, gate_mode, output=None, _q_dtype_a=None, _metadata_transform=None,
    ):  # fmt: skip
        rows, (experts, hidden, _), device = len(hidden_states), w2.shape, hidden_states.device
        is_swiglu, interleaved = activation is ActivationType.Swiglu, gate_mode == "interleave"
        assert activation is ActivationType.Silu or (is_swiglu and quant_type is QuantType.per_1x32)
        assert _q_dtype_a or not (is_swiglu or interleaved), "the rounding would depend on the number of rows"
        token_dtype = _q_dtype_a or w1.dtype
        top_k = topk_ids.shape[1] - RELEASES[self.release].strips_a_slot
        kernels = self._choose(
            1 << (rows - 1).bit_length(), experts, top_k, quant_type, token_dtype, activation, gate_mode
        )
        kernels = _metadata_transform(kernels) if _metadata_transform else kernels
        self.calls.append(Call(hidden_states, topk_ids, kernels, token_dtype, output))
        blocks = -(-(topk_ids.numel() + len(expert_mask) * 32) // 32)
        self.compiled.add((kernels.tuned_for, hidden_states.dtype, blocks > 256))
        _check_kernels(kernels, quant_type, is_swiglu, interleaved, swiglu_limit, bias1, a1_scale)

        given = (hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, w1_scale, w2_scale, a1_scale, bias1, bias2)
        assert all(part.is_contiguous() for part in given if part is not None)
        assert hidden_states.data_ptr() % 16 == 0 and w1.is_shuffled and w2.is_shuffled and dtype == torch.bfloat16
        assert (w1.gate_up_interleave, w2.gate_up_interleave) == (interleaved, False)
        x, w1, w2, topk_weight, topk_ids, expert_mask, w1_scale, w2_scale, a1_scale, bias1, bias2 = map(_on_cpu, given)
        assert 0 < rows < 2**24 and hidden % 256 == 0 and w1.shape[1] % (2 * INNER_MULTIPLE[quant_type]) == 0
        assert num_local_tokens.dtype == torch.int32 and num_local_tokens.shape == (1,)
        live = int(num_local_tokens)
        assert 0 < live <= rows, "the sorter would write out of bounds"
        local = self._local_ids(topk_ids, topk_weight, expert_mask, rows, experts)[:live]
        assert quant_type is not QuantType.per_1x32 or (topk_weight[:live][local >= 0] != 0).all(), "it clears the row"

        x = self._input(x, a1_scale, quant_type, token_dtype, live, hidden)
        out = torch.full((rows, hidden), torch.nan, dtype=dtype)
        out[:live] = 0
        for expert in local[local >= 0].unique().tolist():
            row, slot = (local == expert).nonzero(as_tuple=True)
            assert len(row) == len(row.unique()), "the sorter has one cell for each row and expert"
            projected = _affine(x[row], self._matrix(w1, w1_scale, quant_type, expert, interleaved), bias1, expert)
            inner = _rounded(_gated(projected, is_swiglu, swiglu_limit).to(dtype).float(), quant_type, token_dtype)
            result = _affine(inner, self._matrix(w2, w2_scale, quant_type, expert, False), bias2, expert)
            out[row] += (result * topk_weight[row, slot, None]).to(dtype)
        if output is None:
            return out.to(device)
        assert (output.shape, output.dtype, output.device) == (out.shape, dtype, device) and output.is_contiguous()
        ends = [(part.data_ptr(), part.data_ptr() + part.nbytes) for part in (output, hidden_states)]
        assert min(ends)[1] <= max(ends)[0], "the sorter clears the output before the tokens are read"
        return output.copy_(out)

    def _entry(self, optional, enums_as):
        signature = _signature(TENSORS + OPTIONS, optional)

        def entry(*args, **options):
            signature.bind(*args, **options)
            assert isinstance(options["activation"], enums_as) and isinstance(options["quant_type"], enums_as)
            enums = {
                "activation": ActivationType(options["activation"]),
                "quant_type": QuantType(options["quant_type"]),
            }
            return self.fused_moe(*args, **optional | options | enums)

        entry.__signature__ = signature
        return entry

    def _chooser(self):
        release = RELEASES[self.release]
        signature = _signature(QUESTION, FACTS | dict.fromkeys(release.choice_keywords))

        def choose(token, model_dim, inter_dim, expert, topk, dtype, q_dtype_a, q_dtype_w, q_type, g1u1, act, **facts):
            assert facts.keys() == signature.parameters.keys() - set(QUESTION) and facts["is_ep"]
            assert g1u1 and token.bit_count() == 1 and topk > 0
            return self._choose(token, expert, topk, q_type, q_dtype_a, act, facts["gate_mode"])

        def strip_and_choose(token, model_dim, inter_dim, expert, topk, *rest, is_ep, **facts):
            topk -= int(is_ep)
            return choose(token, model_dim, inter_dim, expert, topk, *rest, is_ep=is_ep, **facts)

        chooser = strip_and_choose if release.strips_a_slot else choose
        chooser.__signature__ = signature
        return chooser

    def _choose(self, tokens, experts, top_k, quant_type, token_dtype, activation, gate_mode):
        kind = (quant_type.name, token_dtype, activation is ActivationType.Swiglu, gate_mode == "interleave")
        rows = [
            row
            for key, row in self.tuned.items()
            if all(cell in (None, size) for cell, size in zip(key, (tokens, experts, top_k), strict=True))
        ]
        chosen = rows[0] if rows else untuned(RELEASES[self.release], tokens, top_k, experts, *kind)
        return replace(chosen, tuned_for=tokens)

    def _local_ids(self, ids, weights, mask, rows, experts):
        assert ids.dtype == mask.dtype == torch.int32 and weights.dtype == torch.float32
        assert ids.shape == weights.shape and len(ids) == rows and ids.shape[1] < 256
        assert set(mask.tolist()) <= {0, 1} and mask.sum() == experts
        assert ids.min() >= 0 and ids.max() < len(mask), "even rows past the count are looked up in the mask"
        local = torch.where(mask == 1, mask.cumsum(0) - 1, -1)[ids]
        if RELEASES[self.release].strips_a_slot:
            assert ids.shape[1] > 1 and (local[:, -1] < 0).all(), "kernels are chosen as if the last slot were a dummy"
        return local

    def _input(self, x, scale, quant_type, token_dtype, live, hidden):
        if scale is None:
            assert x.dtype == torch.bfloat16 and x.shape[1] == hidden
            return _rounded(x[:live].float(), quant_type, token_dtype)
        assert x.dtype == token_dtype
        if quant_type is QuantType.per_1x32:
            assert (x.dtype, scale.dtype, scale.shape) == (FP4, E8M0, (len(x), hidden // 32))
            return from_fp4(x[:live], scale[:live])
        block = {QuantType.per_Token: hidden, QuantType.per_1x128: 128}[quant_type]
        assert (x.dtype, scale.dtype, scale.shape) == (FP8[self.arch], torch.float32, (len(x), hidden // block))
        return x[:live].float() * scale[:live].repeat_interleave(block, 1)

    def _matrix(self, weights, scale, quant_type, expert, interleaved):
        experts, rows, columns = weights.shape
        offsets = weight_offsets(rows, columns, weights.itemsize, interleaved)
        values = bits(weights)[expert].take(offsets).view(weights.dtype)
        if quant_type is QuantType.No:
            assert weights.dtype == torch.bfloat16 and scale is None
            return values.float()
        if quant_type is QuantType.per_1x32:
            assert self.arch == "gfx950" and weights.dtype == FP4
            assert scale.itemsize == 1 and scale.shape == (experts * rows, columns // 16)
            return from_fp4(values, bits(scale)[expert * rows :].take(scale_offsets(rows, columns // 16, interleaved)))
        assert weights.dtype == FP8[self.arch] and scale.dtype == torch.float32
        if quant_type is QuantType.per_Token:
            assert scale.shape == (experts, rows, 1)
            return values.float() * scale[expert]
        assert scale.shape == (experts, rows // 128, columns // 128)
        return values.float() * scale[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)


def _check_kernels(kernels, quant_type, is_swiglu, interleaved, limit, bias, input_scale):
    assert not (kernels.flat or kernels.output_aux or kernels.full_impl), "they take no mask"
    family, options = kernels.stage1.func.__name__, kernels.stage1.keywords
    is_flydsl, is_ck_tile = family == "_flydsl_stage1_wrapper", family == "cktile_moe_stage1"
    assert "gelu" not in options["kernelName"] and "_abf16_" not in options["kernelName"]
    assert interleaved == ("_gui" in options["kernelName"] or is_ck_tile), "gate and up would be mixed up"
    assert is_flydsl or limit in ((None, 7) if is_swiglu else (None,)), "they are not told the limit"
    assert is_flydsl or is_ck_tile == is_swiglu
    assert bias is None or (kernels.has_bias and kernels.stage2_has_bias), "they are not given the biases"
    assert quant_type is not QuantType.per_1x32 or kernels.ksplit <= 1, "they would not round activations"
    misreads = options["xbf16"] or (family == "asm_stage1" and quant_type is QuantType.per_1x128)
    assert input_scale is None or not misreads


def _signature(required, optional):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = dict.fromkeys(required, inspect.Parameter.empty) | optional
    return inspect.Signature([inspect.Parameter(name, kind, default=default) for name, default in defaults.items()])


def _rounded(x, quant_type, dtype):
    if dtype == torch.bfloat16:
        return x
    if quant_type is QuantType.per_1x32:
        return layouts.through_mx(x, dtype)
    return layouts.through_fp8(x, dtype, 128 if quant_type is QuantType.per_1x128 else x.shape[1])


def _gated(projected, is_swiglu, limit):
    limit = limit or (7 if is_swiglu else math.inf)
    gate, up = projected.chunk(2, 1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1) if is_swiglu else F.silu(gate) * up


def _on_cpu(part):
    return part if part is None or part.is_cpu else part.view(torch.uint8).cpu().view(part.dtype)


def _affine(x, matrix, bias, expert):
    """In float64, so that a row's result does not depend on how many others there are."""
    assert bias is None or (bias.dtype == torch.float32 and bias.shape[1:] == matrix.shape[:1])
    return (x.double() @ matrix.double().T).float() + (0 if bias is None else bias[expert])
