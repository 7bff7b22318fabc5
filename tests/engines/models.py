"""Tiny checkpoints for the real engines, and Transformers' answers to hold theirs against."""

import json
import shutil
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rtp_llm_mori.formats.int4 import pack_nibbles
from tests.reference import E2M1
from tests.transformers_host.checkpoints import (
    edit_config,
    randomize,
    read_tensors,
    small_config,
    stock_model,
    write_tensors,
)
from tests.transformers_host.quantized import LAYOUTS, LINEAR

LAYERS = 2
_ATTENTION = {"head_dim": 32, "max_position_embeddings": 128, "vocab_size": 320}
_GLM = {"n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}


class Request(NamedTuple):
    prompt: list[int]
    count: int  # of new tokens


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # of the prompt's tokens, after the first


LONG, SHORT = Request(list(range(3, 250, 11)), 4), Request([7, 200, 31, 90, 15], 2)
PLACEMENT = [[7, 2, 5, 0, 3, 1, 4, 6, 3, 7], [1, 3, 5, 7, 0, 0, 2, 4, 6, 1]]  # two ranks, and a spare slot on each


def placement_variables(folder):
    (file := folder / "placement.txt").write_text(json.dumps({"physical_to_logical_map": PLACEMENT}))
    return {"RTP_LLM_MORI_PLACEMENT_FILE": str(file), "RTP_LLM_MORI_REDUNDANT_EXPERT": "2"}


def remote(function, *args):
    """For a rank to call a function by its name, so that the tests' own process need not import the engine."""
    return resolve_name(function)(*args)


def checkpoint(folder, family, dtype=torch.float32, **changes):
    """GLM has a shared expert, groups of experts and a routed scale."""
    if family == "glm4_moe":
        shape = small_config("mixtral").to_dict()
        sizes = {name: value for name, value in shape.items() if name.endswith(("_size", "_heads", "_layers", "_tok"))}
        config = AutoConfig.for_model(family, **sizes | _ATTENTION | _GLM | changes, routed_scaling_factor=2.5)
    else:
        config = small_config(family, **_ATTENTION | changes)
    randomize(AutoModelForCausalLM.from_config(config, dtype=dtype)).save_pretrained(folder)
    return folder


def _int4(name, shape, symmetric):
    codes, zeros = torch.randint(16, shape), torch.randint(6, 10, (shape[0], shape[1] // 32))
    zeros = zeros.fill_(8) if symmetric else zeros
    scale = ((torch.rand(zeros.shape) + 0.5) / 32).bfloat16()
    stored = {"packed": pack_nibbles(codes.byte()), "scale": scale, "shape": torch.tensor(shape)}
    if not symmetric:
        stored["zero_point"] = pack_nibbles(zeros.T.byte().contiguous()).T
    values = (codes.view(*zeros.shape, 32) - zeros[..., None]) * scale[..., None].float()
    return {f"{name}_{part}": tensor for part, tensor in stored.items()}, values.flatten(1)


def _nvfp4(name, shape):
    codes, scale = torch.randint(16, shape), torch.randint(64, 448, (shape[0], shape[1] // 16)).to(torch.float8_e4m3fn)
    divisor = 4000 * (torch.rand(1) + 0.5)
    stored = {"packed": pack_nibbles(codes.byte()).view(torch.uint8), "scale": scale, "global_scale": divisor}
    values = torch.tensor(E2M1)[codes] * scale.float().repeat_interleave(16, 1) / divisor
    return {f"{name}_{part}": tensor for part, tensor in stored.items()}, values


def _modelopt_nvfp4(name, shape):
    stored, values = _nvfp4(name, shape)
    codes, scale, divisor = stored.values()
    return {name: codes, f"{name}_scale": scale, f"{name}_scale_2": 1 / divisor[0]}, values


def _compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


_INT4 = partial(_compressed, "pack-quantized", type="int", strategy="group", group_size=32)
_NVFP4 = _compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16, symmetric=True)
_LAYOUTS = LAYOUTS | {
    "int4": (_INT4(symmetric=True), LINEAR, partial(_int4, symmetric=True)),
    "int4_zp": (_INT4(symmetric=False), LINEAR, partial(_int4, symmetric=False)),
    "nvfp4": (_NVFP4, LINEAR, _nvfp4),
    "modelopt_nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, LINEAR, _modelopt_nvfp4),
}


def quantize_experts(plain, folder, layout):
    """Fill `folder` with quantised experts, and `plain` with the values that they stand for."""
    torch.manual_seed(0)
    section, applies, rewrite = _LAYOUTS[layout]
    expanded, packed = read_tensors(plain), {}
    others = [name.removesuffix(".weight") for name, it in expanded.items() if ".experts." not in name and it.dim() > 1]
    for name, tensor in expanded.items():
        parts = {name: tensor}
        if ".experts." in name and applies.search(name):
            parts, expanded[name] = rewrite(name, tensor.shape)
        packed |= parts
    shutil.copytree(plain, folder)
    write_tensors(plain, expanded)
    write_tensors(folder, packed)
    if section["quant_method"] == "quark":
        empty = {"layer_quant_config": {}, "layer_type_quant_config": {}}
        section = section | empty | {"exclude": others, "export": section["export"] | {"kv_cache_group": []}}
    elif section["quant_method"] != "mxfp4":
        section = section | {"ignored_layers" if section["quant_method"] == "fp8" else "ignore": others}
    edit_config(folder, quantization_config=section)
    return folder


@torch.no_grad()
def assert_like_transformers(folder, requests, answers, exact=True):
    """In bfloat16, rounding now and then sends a token to another expert, so only the median is held."""
    model = stock_model(folder, dtype=torch.float32)
    for request, answer in zip(requests, answers, strict=True):
        text, length = torch.tensor(request.prompt + answer.tokens), len(request.prompt)
        logprobs = model(text[None]).logits[0, :-1].log_softmax(-1)
        gaps = (logprobs.gather(1, text[1:, None])[: length - 1, 0] - torch.tensor(answer.logprobs)).abs()
        assert len(answer.tokens) == request.count
        if exact:
            assert gaps.max() < 1e-4
            assert logprobs[length - 1 :].argmax(-1).tolist() == answer.tokens
        else:
            assert gaps.median() < 0.05
            new = logprobs[length - 1 :]
            assert (new.amax(1) - new.gather(1, text[length:, None])[:, 0]).median() < 0.1


@dataclass
class Seen:
    layers: list
    routers: set[str]
    leftover_bytes: int  # of the engine's own copy of the experts
    plans: list = field(default_factory=list)  # of each step
    calls: int = 0  # of our layers
    exchanges: int = 0
    slots: list = field(default_factory=list)  # each layer's experts, over all ranks, in the end
    load: int = 0  # the pairs that this rank has counted

    def finish(self):
        self.slots = [layer.expert_map.replicas.experts.tolist() for layer in self.layers]
        self.load = sum(int(layer.expert_map.counts.sum()) for layer in self.layers)

    def __getstate__(self):
        return vars(self) | {"layers": None}


def inspect(model):
    """Watch the plugin's layers in `model`."""
    modules = [module for module in model.modules() if hasattr(module, "rtp_llm_mori")]
    layers = [module.rtp_llm_mori.moe for module in modules]
    leftover = sum(it.nbytes for module in modules for name, it in module.named_parameters() if name.startswith("w"))
    seen, steps = Seen(layers, {layer.router.name for layer in layers}, leftover), layers[0]._steps
    running, exchange = steps.running, steps._coordinator.exchange

    def run(plan, *args, **kwargs):
        seen.plans.append(plan)
        return running(plan, *args, **kwargs)

    def count_exchange(*args, **kwargs):
        seen.exchanges += 1
        return exchange(*args, **kwargs)

    def count_call(*_):
        seen.calls += 1

    steps.running, steps._coordinator.exchange = run, count_exchange
    for layer in layers:
        layer.register_forward_hook(count_call)
    return seen


def assert_one_step_a_pass(seen, router):
    assert (seen.routers, seen.leftover_bytes, seen.exchanges) == ({router}, 0, 0)
    assert seen.calls == LAYERS * len(seen.plans) > 0
