"""The plugin's life in one of vLLM's workers: its start, each model's load, and its end."""

from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.utils.torch_utils import set_default_torch_dtype

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.hosts.common.experts import Factories, check_attached, for_model
from rtp_llm_mori.hosts.common.hooks import Function, check_overrides, find, wrap
from rtp_llm_mori.hosts.common.refusals import refuse, refuse_call
from rtp_llm_mori.hosts.vllm.gate import replace_gates
from rtp_llm_mori.hosts.vllm.method import Overrides, adopt_method, describe
from rtp_llm_mori.hosts.vllm.stepping import Stepper
from rtp_llm_mori.hosts.vllm.validate import check_settings

_MOE = "vllm.model_executor.layers.fused_moe"
_LOADER = "vllm.model_executor.model_loader.utils"
# These families have code for each kind of GPU that goes round the layer, to its weights or its kernel.
_OWN_KERNELS = (
    "deepseek_v4", "deepseek_v41", "ergo", "flint", "inkling", "inkling2", "kimi_k3", "minimax_m3", "muse_spark",
    "nemotron_shortcut", "qwen4_exp", "step5", "zaya",
)  # fmt: skip


class Plugin:
    def __init__(self, options: MoeConfig) -> None:
        self._options, self._factories = options, Factories()
        check_overrides(f"{_MOE}.fused_moe_method_base.FusedMoEMethodBase", Overrides)
        for name in ("do_naive_dispatch_combine", "_fused_output_is_reduced"):  # the readers of what is overridden
            find(f"{_MOE}.runner.moe_runner.MoERunner", name)
        experts = f"{_MOE}.routed_experts.RoutedExperts"
        wrap(experts, "_get_quant_method", lambda stock, *args, **kwargs: adopt_method(stock(*args, **kwargs)))
        wrap(experts, "__init__", self._construct_experts)
        wrap(_LOADER, "initialize_model", _construct_model)
        wrap(_LOADER, "process_weights_after_loading", self._finish_loading)
        self._stepper = Stepper()

    def serve(self, worker: Any) -> None:
        self._factories = factories = Factories()
        self._options = for_model(self._options, worker.model_config.hf_text_config)
        check_settings(worker.vllm_config, self._options)
        self._stepper.serve(worker, factories)

        def load_model(stock: Function, *args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            check_attached(worker.get_model())
            if not factories and get_pp_group().world_size == 1:
                refuse([f"{type(worker.get_model()).__name__} does not build its experts with vLLM's RoutedExperts"])

        def shutdown(stock: Function) -> None:
            factories.leave()
            stock()

        wrap(worker, "load_model", load_model)
        wrap(worker, "shutdown", shutdown)
        for name in ("reload_weights", "save_sharded_state", "save_tensorized_model"):
            wrap(worker, name, refuse_call)

    def _construct_experts(self, stock: Function, layer: Any, *args: Any, **kwargs: Any) -> None:
        stock(layer, *args, **kwargs)
        self._factories.expect(layer, describe(layer, self._options))

    def _finish_loading(self, stock: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        """vLLM counts what is allocated here as weights, and sizes its KV cache by the rest."""
        stock(model, *args, **kwargs)
        with set_default_torch_dtype(torch.float32):
            self._factories.build(model)
            replace_gates(model)


def _construct_model(stock: Function, *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    if type(model).__module__.startswith(tuple(f"vllm.models.{family}." for family in _OWN_KERNELS)):
        refuse([f"{type(model).__name__} runs its experts with kernels of its own; start it without the plugin"])
    return model
