"""One rank's engine. It treats the Python model as RTP-LLM's C++ does."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist
from rtp_llm import parts
from rtp_llm.models.base_model import BaseModel
from rtp_llm.utils.model_weight import W

from tests.reference import random_batch, reference, row_error, shard
from tests.rtp_llm.scenario import route


class PyModel(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, inputs, fmha_impl=None):
        assert fmha_impl == "attention"
        return [layer(inputs.hidden) for layer in self.layers]


class Model(BaseModel):
    def __init__(self, scenario, checkpoint, switches):
        self.checkpoint, self.moe_config, self._gfx950 = checkpoint, switches, scenario.arch == "gfx950"
        self.model_config, self.parallelism_config = scenario.model_config(checkpoint), scenario.ranks(dist.get_rank())
        self.hw_kernel_config = SimpleNamespace(enable_cuda_graph=scenario.enable_cuda_graph)
        self.device_resource_config = SimpleNamespace(enable_layer_micro_batch=scenario.enable_layer_micro_batch)
        self._weight_alias_names, self.weight = (), None

    def support_cuda_graph(self):
        return True

    def _init_custom_module(self):
        return None

    def create_model_loader(self):
        return SimpleNamespace(_py_eplb=None)

    @torch.inference_mode()
    def _load(self, device):
        self.device, ranks = "cpu", self.parallelism_config
        share = self.checkpoint.experts // ranks.ep_size
        mine = range(share * ranks.ep_rank, share * (ranks.ep_rank + 1))
        self.weight = [self._as_loaded(shard(layer, mine)) for layer in self.checkpoint.layers()]

    def _as_loaded(self, weights):
        layer = dict.fromkeys(self.checkpoint.extra_keys, torch.zeros(1))
        for keys, name in (((W.moe_w1, W.moe_s1), "gate_up"), ((W.moe_w2, W.moe_s2), "down")):
            tensors = [part for part in (getattr(weights, name), getattr(weights, f"{name}_scale")) if part is not None]
            if name == "gate_up":  # the host stacks up before gate
                tensors = [torch.cat(part.chunk(2, 1)[::-1], 1) for part in tensors]
            layer.update(zip(keys, parts.rewrite(keys, tensors, self._gfx950), strict=False))
        return layer

    def _create_python_model(self):
        configs = (self.model_config, self.parallelism_config)
        layers = self.weight if self.checkpoint.uses_factory else []
        self.py_model = PyModel([parts.MoeLayer(*configs, weights, self.moe_config) for weights in layers])


class BackendManager:
    def __init__(self, scenario, switches):
        self.scenario, self.stopped = scenario, False
        self.models = [Model(scenario, checkpoint, switches) for checkpoint in scenario.checkpoints]
        self._loop = ThreadPoolExecutor(1)

    def start(self):
        parts.connect(self.scenario.ranks(dist.get_rank()), dist.new_subgroups(self.scenario.tp_size)[0])
        dist.barrier()  # or a rank that is refused at once would break off one that is still connecting
        for model in self.models:
            model.load()
        self._forwards = [model.py_model.forward for model in self.models]

    def stop(self):
        self._loop.shutdown()
        self.stopped = True

    def layers(self, model=0):
        """The plugin's."""
        return [layer.fused_moe.router.layer for layer in self.models[model].py_model.layers]

    def batch(self, tokens, model=0):
        checkpoint, group = self.models[model].checkpoint, dist.get_rank() // self.scenario.attention_tp_size
        return random_batch(checkpoint.config, tokens, checkpoint.dtype, seed=group)[0]

    def forward(self, hidden, model=0):
        """Every layer's output."""
        inputs = SimpleNamespace(input_ids=torch.zeros(len(hidden), dtype=torch.int32), hidden=hidden)
        return self._loop.submit(torch.inference_mode()(self._forwards[model]), inputs, "attention").result()

    def run(self, tokens, model=0, routing=route):
        """One pass, and its worst error."""
        checkpoint, hidden = self.models[model].checkpoint, self.batch(tokens, model)
        routes = routing(hidden, checkpoint.config)
        expected = [reference(checkpoint.config, weights, hidden, *routes) for weights in checkpoint.layers()]
        errors = [row_error(*pair) for pair in zip(self.forward(hidden, model), expected, strict=True)]
        return torch.tensor([0.0, *errors]).max().item()
