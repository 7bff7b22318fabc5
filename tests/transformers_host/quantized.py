"""Rewrites a small checkpoint in each published quantised layout."""

import re
import shutil
from math import ceil

import torch

from tests.reference import E2M1
from tests.transformers_host.checkpoints import edit_config, read_tensors, write_tensors

LINEAR = re.compile(r"(_proj|_proj_with_mqa|\.w[123])\.weight$")
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "ch_axis": -1}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def quark_fp8(qscheme):
    return {"dtype": "fp8_e4m3", "qscheme": qscheme, "group_size": None, "block_size": None, "scale_type": "float"}


def quark(weight, inputs, **changes):
    layer = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    export = {"pack_method": "reorder", "weight_format": "real_quantized"}
    return {"quant_method": "quark", "global_quant_config": layer, "exclude": ["lm_head"], "export": export} | changes


def random_mxfp4(shape):
    """Codes, scales and the values that they stand for."""
    codes = torch.randint(16, shape)
    scale = torch.randint(121, 124, (*shape[:-1], shape[-1] // 32))
    values = torch.tensor(E2M1)[codes] * torch.exp2(scale - 127.0).repeat_interleave(32, -1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scale.byte(), values


def random_fp8(shape, qscheme):
    rows, columns = shape
    codes = (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = {"per_tensor": (), "per_channel": (rows,), "per_block": (ceil(rows / 128), ceil(columns / 128))}
    scale = (torch.rand(scales[qscheme]) + 0.5) / 640
    if qscheme == "per_block":
        return codes, scale, codes.float() * torch.kron(scale, torch.ones(128, 128))[:rows, :columns]
    return codes, scale, codes.float() * scale.view(-1, 1)


def _block_fp8(name, shape):
    codes, scale, values = random_fp8(shape, "per_block")
    return {name: codes, f"{name}_scale_inv": scale}, values


def _quark_channel(name, shape):
    codes, scale, values = random_fp8(shape, "per_channel")
    return {name: codes, f"{name}_scale": scale}, values


def _quark_static(name, shape):
    codes, scale, values = random_fp8(shape, "per_tensor")
    calibrated = ["input_scale"] + ["output_scale"] * ("k_proj" in name)
    extras = {name.removesuffix("weight") + extra: torch.tensor(0.1) for extra in calibrated}
    return {name: codes, f"{name}_scale": scale} | extras, values


def _quark_mxfp4(name, shape):
    codes, scale, values = random_mxfp4(shape)
    return {name: codes, f"{name}_scale": scale}, values


def _gpt_oss(name, shape):
    codes, scale, values = random_mxfp4((shape[0], shape[2], shape[1]))
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scale}, values.mT


def _quark_gpt_oss(name, shape):
    codes, scale, values = random_mxfp4((shape[0], shape[2], shape[1]))
    path, _, part = name.rpartition(".")
    stacks = {"weight": codes, "weight_scale": scale}
    return {f"{path}.{e}.{part}.{kind}": stacks[kind][e].clone() for kind in stacks for e in range(shape[0])}, values.mT


STACKS = re.compile(r"experts\.\w+_proj$")
_DYNAMIC = {"is_dynamic": True}
# The config section, the tensors that it applies to, and what each becomes.
LAYOUTS = {
    "fp8_block": (BLOCK_FP8, LINEAR, _block_fp8),
    "quark_fp8_channel": (quark(quark_fp8("per_channel"), quark_fp8("per_channel") | _DYNAMIC), LINEAR, _quark_channel),
    "quark_fp8_static": (quark(quark_fp8("per_tensor"), quark_fp8("per_tensor")), LINEAR, _quark_static),
    "quark_mxfp4": (quark(QUARK_FP4, QUARK_FP4 | _DYNAMIC), LINEAR, _quark_mxfp4),
    "gpt_oss_mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, STACKS, _gpt_oss),
    "quark_gpt_oss": (quark(QUARK_FP4, None), STACKS, _quark_gpt_oss),
}


def quantized_copy(plain, folder, layout):
    """Fill `folder` with quantised weights, and `plain` with the values that they stand for."""
    torch.manual_seed(0)
    section, applies, rewrite = LAYOUTS[layout] if isinstance(layout, str) else layout
    expanded, packed = read_tensors(plain), {}
    for name, tensor in expanded.items():
        if applies.search(name):
            parts, expanded[name] = rewrite(name, tensor.shape)
            packed |= parts
        elif layout == "quark_gpt_oss" and name.endswith("_proj_bias"):
            path, _, part = name.removesuffix("_bias").rpartition(".")
            packed |= {f"{path}.{expert}.{part}.bias": row.clone() for expert, row in enumerate(tensor)}
        else:
            packed[name] = tensor
    shutil.copytree(plain, folder)
    write_tensors(plain, expanded)
    write_tensors(folder, packed)
    edit_config(folder, quantization_config=section)
    return folder
