"""Matrices written by the exporters' own libraries, each with the values that the library reads back."""

import importlib
import importlib.util
import sys
from functools import partial

import pytest
import torch

from tests.transformers_host.quantized import quark


def lone_module(name, *skipped):
    """Import it without running the `__init__` of the `skipped` packages, which want whole training stacks."""
    if (root := name.partition(".")[0]) not in sys.modules and not importlib.util.find_spec(root):
        pytest.skip(f"{root} is not installed")
    for package in skipped:
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def random_int4(shape, size, symmetric):
    """Codes, scales and zero points, and a layer that holds their values. Every step is exact in float16."""
    groups = (shape[0], -(-shape[1] // size))
    codes, scale = torch.randint(16, shape), torch.randint(16, 48, groups) / 1024
    zero = torch.full(groups, 8) if symmetric else torch.randint(1, 16, groups)
    group = torch.arange(shape[1]) // size
    layer = torch.nn.Linear(*shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_((codes - zero[:, group]) * scale[:, group])
    return codes, scale, zero, layer


def renamed(name, tensors):
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


def awq(name, shape, size=32):
    gemm = lone_module("awq.modules.linear.gemm", "awq", "awq.modules.linear")
    _, scale, zero, layer = random_int4(shape, size, symmetric=False)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, size, scales=scale.T.contiguous(), zeros=zero.T.contiguous())
    values = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, size)
    return renamed(name, packed.state_dict()), values.T.float()


def gptq(name, shape, size, symmetric):
    module = lone_module("auto_gptq.nn_modules.qlinear.qlinear_cuda_old", "auto_gptq")
    _, scale, zero, layer = random_int4(shape, shape[1] if size < 0 else size, symmetric)
    packed = module.QuantLinear(4, size, *shape[::-1], bias=True, weight_dtype=torch.float32)
    packed.pack(layer, scale, zero.float(), None)
    packed.autogptq_cuda_available = False
    return renamed(name, packed.state_dict()), packed(torch.eye(shape[1])).T


def quark_int4(name, shape, dtype, reorder):
    packer = lone_module("quark.torch.utils.pack", "quark.torch", "quark.torch.quantization").Pack_4_bits(
        "per_group", dtype
    )
    codes, scale, zero, _ = random_int4(shape, 32, symmetric=dtype == "int4")
    weight, zeros = (packer.pack((it - 8 * (dtype == "int4")).int(), reorder) for it in (codes, zero))
    steps = packer.unpack(weight, reorder) - packer.unpack(zeros, reorder).repeat_interleave(32, 1)
    tensors = {"weight": weight, "weight_scale": scale.T, "weight_zero_point": zeros}
    return renamed(name, tensors), steps * scale.repeat_interleave(32, 1)


def modelopt_nvfp4(name, shape):
    root = "modelopt.torch.quantization"
    skipped = ("modelopt.torch", root, f"{root}.qtensor", f"{root}.backends")
    nvfp4 = lone_module(f"{root}.qtensor.nvfp4_tensor", *skipped).NVFP4QTensor
    codes, scale, overall = nvfp4.quantize(torch.randn(shape) * (0.1 + torch.rand(()) / 10), 16)
    values = codes.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    return renamed(name, tensors | {"input_scale": torch.tensor(0.1)}), values


def compressed(preset, format, **changes):
    """The library's own section for one of its presets, and its writer."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import utils

    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    config = library.quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    compressor = library.compressors.BaseCompressor.get_value_from_registry(format)

    def write(name, shape):
        weight = torch.randn(shape) * (0.1 + torch.rand(()) / 10)
        rows, columns = args.block_structure or (shape[0] if args.strategy == "tensor" else 1, args.group_size)
        blocks = weight.view(shape[0] // rows, rows, -1, columns or shape[1])
        low, high, state = blocks.amin((1, 3)), blocks.amax((1, 3)), {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
        scale, zero = utils.calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scale.view(1) if args.strategy == "tensor" else scale}
        stored = compressor.compress(state | ({} if args.symmetric else {"weight_zero_point": zero}), scheme)
        return renamed(name, stored), compressor.decompress(stored, scheme)["weight"].float()

    return config.model_dump(mode="json"), write


def quark_layout(dtype, method):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": 32, "symmetric": dtype == "int4", "ch_axis": -1}
    section = quark(weight, None, export={"pack_method": method, "weight_format": "real_quantized"})
    return section, partial(quark_int4, dtype=dtype, reorder=method == "reorder")


def gptq_layout(size, symmetric):
    section = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": symmetric, "desc_act": False}
    return section, partial(gptq, size=size, symmetric=symmetric)


# The format that each should load as, and what makes its section and its writer.
EXPORTS = {
    "awq": ("int4_zp", lambda: ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq)),
    "gptq": ("int4_g64", partial(gptq_layout, 64, True)),
    "gptq asymmetric": ("int4_g128_zp", partial(gptq_layout, 128, False)),
    "gptq by row": ("int4_g128", partial(gptq_layout, -1, True)),
    "quark int4": ("int4", partial(quark_layout, "int4", "reorder")),
    "quark uint4": ("int4_zp", partial(quark_layout, "uint4", "order")),
    "modelopt nvfp4": ("nvfp4", lambda: ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4)),
    "compressed int4": ("int4", partial(compressed, "W4A16", "pack-quantized", group_size=32)),
    "compressed int4 asymmetric": ("int4_g64_zp", partial(compressed, "W4A16_ASYM", "pack-quantized", group_size=64)),
    "compressed nvfp4": ("nvfp4", partial(compressed, "NVFP4", "nvfp4-pack-quantized")),
    "compressed mxfp4": ("mxfp4", partial(compressed, "MXFP4A16", "mxfp4-pack-quantized")),
    "compressed fp8 by tensor": ("fp8_channel", partial(compressed, "FP8", "float-quantized")),
    "compressed fp8 by channel": ("fp8_channel", partial(compressed, "FP8_DYNAMIC", "float-quantized")),
    "compressed fp8 by block": ("fp8_block", partial(compressed, "FP8_BLOCK", "float-quantized")),
}
