"""The parts of RTP-LLM that the plugin touches, and nothing else, for machines with no checkout."""

import enum
import os
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from tests.aiter.layouts import shuffle_weight
from tests.rtp_llm.shared import SelectTopk, e8m0_shuffle

Group = enum.Enum("Group", "TP DP_AND_TP")
_FIRST, _SECOND = "partial_moe_weights.intermediate_weight", "partial_moe_weights.intermediate_weight2"
W = SimpleNamespace(
    moe_w1=f"{_FIRST}.kernel",
    moe_w2=f"{_SECOND}.kernel",
    moe_s1=f"{_FIRST}.weight_only_quant_scale",
    moe_s2=f"{_SECOND}.weight_only_quant_scale",
)
_groups, _gathered = {}, {}


@dataclass
class ExpertForwardPayload:
    expert_x: torch.Tensor


@dataclass
class CombineForwardPayload:
    fused_expert_output: torch.Tensor


@dataclass
class StrategyAttributes:
    router_class: type
    executor_class: type
    quant_config: object


class Part:
    topk_ids_dtype = torch.int64


class MoeStrategy:
    priority = 62

    def can_handle(self, config):
        return True

    def get_attributes(self):
        raise AssertionError("a built-in strategy was chosen")

    def create_router(self, config):
        return self.get_attributes().router_class()

    def create_executor(self, config, weights):
        return self.get_attributes().executor_class()


class FusedMoeFactory:
    strategies = [MoeStrategy()]  # noqa: RUF012

    def __init__(self):
        self.registry = SimpleNamespace(register=self.strategies.append)


class FusedMoe(torch.nn.Module):
    @torch.inference_mode()
    def __init__(self, adapter, weights):
        super().__init__()
        willing = [strategy for strategy in FusedMoeFactory.strategies if strategy.can_handle(adapter)]
        strategy = max(willing, key=lambda strategy: strategy.priority)
        self.router = strategy.create_router(adapter)
        self.executor = strategy.create_executor(adapter, weights)
        assert self.router.router_type() and self.executor.executor_type(), "the host logs both"

    def forward(self, hidden_states, topk_weights, topk_ids, a1_scale=None, skip_tp_allreduce=False, **given):
        assert self.router.supports_skip_tp_allreduce or not skip_tp_allreduce
        usual = {"activation": "silu", "expert_map": None, "apply_router_weight_on_input": False}
        payload = self.router.prepare(hidden_states, a1_scale, None, topk_weights, topk_ids)
        results = CombineForwardPayload(torch.empty_like(payload.expert_x))
        if len(payload.expert_x):
            results = self.executor.execute(payload, a2_scale=None, extra_expert_args=None, **usual | given)
        return self.router.finalize(results, topk_weights, topk_ids, False, {"skip_tp_allreduce": skip_tp_allreduce})


class MoeLayer(torch.nn.Module):
    def __init__(self, config, ranks, weights, switches):
        super().__init__()
        assert not switches.fake_balance_expert, "the host's own is not implemented on ROCm"
        assert not switches.use_mori_ep, "the host would have started MoRI's heap"
        shape = {name: getattr(config, name) for name in ("hidden_size", "expert_num", "moe_k")}
        adapter = SimpleNamespace(
            model_config=config, parallelism_config=ranks, tp_size=ranks.get_attn_tp_size(), **shape
        )
        self.fused_moe, self._select, self._moe_k = FusedMoe(adapter, weights), SelectTopk(config), config.moe_k
        self.w1, self.w2 = weights[W.moe_w1], weights[W.moe_w2]
        self.num_local_experts = self.w1.shape[0]
        self.ffn_tp_size = ranks.get_ffn_tp_size()
        self.use_ep_shared_allreduce = config.moe_style == 2 and self.ffn_tp_size > 1
        self.use_unified_tp_allreduce = False

    def forward(self, hidden):
        weights = torch.empty(len(hidden), self._moe_k)
        ids = torch.empty_like(weights, dtype=self.fused_moe.executor.topk_ids_dtype)
        self._select(hidden, ids, weights)
        out = self.fused_moe(hidden, weights, ids, activation="SiGLU", skip_tp_allreduce=self.use_unified_tp_allreduce)
        if self.use_ep_shared_allreduce:
            return out + all_reduce(torch.zeros_like(out), Group.TP)  # a shared expert that adds nothing
        return all_reduce(out, Group.TP) if self.use_unified_tp_allreduce else out


class BaseModel:
    def load(self):
        self._load("cuda")
        self._create_python_model()


def all_gather(part, group):
    """One buffer for each shape, as in the host's graphs."""
    shape = (_groups[group].size() * len(part), *part.shape[1:])
    whole = _gathered.setdefault(shape, part.new_empty(shape))
    dist.all_gather(list(whole.chunk(_groups[group].size())), part, _groups[group])
    return whole


def all_reduce(tensor, group):
    dist.all_reduce(tensor, group=_groups[group])
    return tensor


def barrier(group):
    dist.barrier(_groups[group])


def connect(ranks, tp_group):
    _groups.update({Group.TP: tp_group, Group.DP_AND_TP: dist.group.WORLD})


def switches(argv, ranks):
    """Each is on unless it is turned off, which is never kinder than the host."""
    given = dict(zip(argv[::2], argv[1::2], strict=True))

    def read(name, default):
        return given.get(f"--{name}", os.environ.get(name.upper(), default))

    names = ("use_mori_ep", "fake_balance_expert", "use_deepep_moe", "use_deepep_low_latency")
    values = {name: read(name, "1") != "0" for name in names}
    return SimpleNamespace(moe_strategy=read("moe_strategy", "auto"), **values)


def rewrite(keys, tensors, gfx950):
    if keys[0] == W.moe_w1:
        tensors = [torch.cat(part.chunk(2, 1)[::-1], 1) for part in tensors]
    values, scales = shuffle_weight(tensors[0]), tensors[1:]
    if values.dtype == torch.uint8:
        return values, e8m0_shuffle(scales[0].flatten(0, 1)).view(*values.shape[:2], -1)
    if values.dtype == torch.float8_e4m3fn and not gfx950:
        codes = values.view(torch.uint8)
        return torch.where(codes == 128, 0, codes).view(torch.float8_e4m3fnuz), 2 * scales[0]
    return values, *scales


def install():
    moe = "models_py.modules.factory.fused_moe"
    modules = {
        "device.device_type": {"is_hip": lambda: True},
        "utils.model_weight": {"W": W},
        "models.base_model": {"BaseModel": BaseModel},
        "models_py.distributed.collective_torch": {it.__name__: it for it in (Group, all_gather, all_reduce, barrier)},
        moe: {"FusedMoeFactory": FusedMoeFactory},
        f"{moe}.defs.fused_moe": {
            "ExpertForwardPayload": ExpertForwardPayload,
            "CombineForwardPayload": CombineForwardPayload,
            "FusedMoeDataRouter": Part,
            "FusedMoeExpertExecutor": Part,
        },
        f"{moe}.defs.priority_attributes": {"StrategyAttributes": StrategyAttributes},
        f"{moe}.defs.quant_config": {"FusedMoEQuantConfig": object},
        f"{moe}.defs.strategy_base": {"MoeStrategy": MoeStrategy},
        f"{moe}.defs.type": {
            "RouterType": enum.Enum("RouterType", "BATCHED_DATA"),
            "ExecutorType": enum.Enum("ExecutorType", "FUSED_MOE"),
        },
    }
    for name, contents in modules.items():
        module = sys.modules[f"rtp_llm.{name}"] = ModuleType(f"rtp_llm.{name}")
        vars(module).update(contents)
    return SimpleNamespace(MoeLayer=MoeLayer, connect=connect, rewrite=rewrite, switches=switches)
