"""RTP-LLM's own Python on the CPU, with hollow modules in place of its native ones and of AITER.

Its flag parser, `BaseModel.load`, ROCm weight rewrites, `GenericMoeLayer`, collectives and whole `fused_moe`
package run as they are. The package is imported only when a layer is built, as in the server.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from tests.aiter.layouts import shuffle_weight
from tests.rtp_llm.shared import SelectTopk, e8m0_shuffle

_NATIVE = ("rtp_llm.ops.", "librtp_compute_ops.", "aiter.", "aiter_meta.")


def _invent(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    setattr(owner, name, HollowType(name, (Hollow,), {}))
    return getattr(owner, name)


class HollowType(type):
    __getattr__ = _invent


class Hollow(metaclass=HollowType):
    __getattr__ = _invent

    def __init__(self, *args, **kwargs):
        pass


class HollowModule(ModuleType):
    __getattr__ = _invent


class NativeFinder:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(_NATIVE) else None

    def create_module(self, spec):
        return HollowModule(spec.name)

    def exec_module(self, module):
        module.shuffle_weight, module.e8m0_shuffle = shuffle_weight, e8m0_shuffle


def moe_layer(*args):
    from rtp_llm.models_py.model_desc import generic_moe

    generic_moe.SelectTopk = SelectTopk
    generic_moe.LinearFactory = SimpleNamespace(create_linear_from_weights=lambda *_: torch.nn.Identity())
    generic_moe.DenseMLP = lambda *_, **__: lambda hidden, **_: torch.zeros_like(hidden)
    return generic_moe.GenericMoeLayer(*args)


def connect(ranks, tp_group):
    from rtp_llm.models_py.distributed import collective_torch as host

    host._initialized, host._parallelism_config = True, ranks
    host._group_map.update({f"TP{ranks.dp_rank}": tp_group, host.Group.DP_AND_TP: dist.group.WORLD})


def switches(argv, ranks):
    from rtp_llm.config.server_config_setup import auto_configure_deepep
    from rtp_llm.ops import RoleType
    from rtp_llm.server.server_args.server_args import setup_args

    sys.argv[1:] = argv
    configs = setup_args()
    moe = configs.moe_config
    moe.use_deepep_moe, moe.use_deepep_low_latency, moe.use_mori_ep = False, True, False  # the C++ defaults
    auto_configure_deepep(moe, configs.deep_ep_config, ranks, RoleType.PDFUSION, ll_num_max_token=32)
    return SimpleNamespace(**{name: value for name, value in vars(moe).items() if not isinstance(value, type)})


def rewrite(keys, tensors, gfx950):
    from rtp_llm.device.device_impl import RocmImpl

    device = RocmImpl.__new__(RocmImpl)
    device._is_gfx950 = lambda: gfx950
    tensors = [device.shuffle_moe_weight(part, part.dtype, key) for key, part in zip(keys, tensors, strict=False)]
    return device.convert_fp8_weight_params(*tensors) if tensors[0].dtype == torch.float8_e4m3fn else tensors


def install():
    sys.meta_path.insert(0, NativeFinder())
    from rtp_llm.device import device_type

    device_type.get_device_type = lambda: device_type.DeviceType.ROCm
    name = "rtp_llm.model_loader.weight_manager"  # it opens a stream on the GPU
    sys.modules[name] = HollowModule(name)
    return SimpleNamespace(MoeLayer=moe_layer, connect=connect, rewrite=rewrite, switches=switches)
