"""The plugin's life in one of SGLang's processes: each model's load, and each forward pass."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from rtp_llm_mori import MoeConfig
from rtp_llm_mori.hosts.common.experts import Factories, for_model
from rtp_llm_mori.hosts.common.hooks import Function, check_overrides, find, wrap
from rtp_llm_mori.hosts.common.refusals import refuse, refuse_call
from rtp_llm_mori.hosts.sglang.method import Overrides, PassThroughDispatcher, adopt
from rtp_llm_mori.hosts.sglang.stepping import Stepper
from rtp_llm_mori.hosts.sglang.validate import check_settings
from rtp_llm_mori.utils.versions import require

_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_EXPORTER = "sglang.srt.model_executor.model_runner_components.weight_exporter.WeightExporter"


class Plugin:
    def __init__(self, options: MoeConfig) -> None:
        self._options, self._factories = options, Factories()
        self._stepper = Stepper(self._factories)

    def attach(self) -> None:
        """SGLang's own hook registry only logs a target that has moved."""
        require("sglang", "1.0", "the SGLang plugin")
        check_overrides("sglang.srt.layers.quantization.base_config.FusedMoEMethodBase", Overrides)
        plain_layer = find(_LAYER, "FusedMoE")
        wrap(plain_layer, "__init__", self._construct_experts)
        wrap(_LAYER, "create_moe_dispatcher", lambda *_, **__: PassThroughDispatcher())
        wrap("sglang.srt.layers.moe.ep_moe.layer", "get_moe_impl_class", lambda *_, **__: plain_layer)
        wrap("sglang.srt.layers.dp_attention", "require_mlp_tp_gather", _share_counts)
        wrap(_RUNNER, "load_model", self._load_model)
        wrap(_RUNNER, "forward", self._forward)
        for name in ("save_sharded_model", "save_remote_model", "send_weights_to_remote_instance"):
            wrap(_EXPORTER, name, refuse_call)

    def _load_model(self, stock: Function, runner: Any) -> None:
        """SGLang sizes its KV cache later, by the memory that is then free."""
        if not runner.is_draft_worker:
            self._options = for_model(self._options, runner.model_config.hf_text_config)
            check_settings(self._options)
        stock(runner)
        self._factories.build(runner.model)
        if not self._factories and get_parallel().pp_size == 1:
            refuse([f"{type(runner.model).__name__} builds no experts with SGLang's FusedMoE"])

    def _construct_experts(self, stock: Function, layer: Any, *args: Any, **kwargs: Any) -> None:
        stock(layer, *args, **kwargs)
        if type(layer).__name__ != "FusedMoE":
            refuse([f"the model runs its experts with {type(layer).__name__}; start it without the plugin"])
        self._factories.expect(layer, adopt(layer, self._options, self._stepper.run))

    def _forward(self, stock: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
        with self._stepper.forward_pass(runner.is_draft_worker):
            return stock(runner, *args, **kwargs)


def _share_counts(stock: Function, **kwargs: Any) -> bool:
    """Otherwise a data-parallel rank may know only its own count, and replay a graph of another size."""
    return bool(get_parallel().attn_dp_enabled or stock(**kwargs))
