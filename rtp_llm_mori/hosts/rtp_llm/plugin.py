"""The plugin's life in one of RTP-LLM's ranks: start, each model's load, and stop."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from rtp_llm.models_py.distributed.collective_torch import Group, all_gather, barrier
from torch import Tensor

from rtp_llm_mori import FusedMoe, FusedMoeFactory
from rtp_llm_mori.hosts.common.ranks import for_draft, is_asked_to_send
from rtp_llm_mori.hosts.rtp_llm.options import inherited_options
from rtp_llm_mori.hosts.rtp_llm.stepping import Model, Stepper, holds_the_same_tokens
from rtp_llm_mori.hosts.rtp_llm.validate import check_settings
from rtp_llm_mori.hosts.rtp_llm.weights import QUARK_MXFP4, quantization_of, take_weights

Method = Callable[..., Any]


class Plugin:
    def __init__(self) -> None:
        self._options = inherited_options()
        self._stepper = Stepper()
        self._loading: Model | None = None  # from a model's first layer to the end of its load

    def attach(self, backend: ModuleType) -> None:
        """The host's modules probe the GPU and the process groups, so each is left for the host to import."""
        wrapt.register_post_import_hook(self._register, "rtp_llm.models_py.modules.factory.fused_moe")
        wrapt.register_post_import_hook(self._wrap_load, "rtp_llm.models.base_model")
        wrapt.wrap_function_wrapper(backend.BackendManager, "start", self._start)
        wrapt.wrap_function_wrapper(backend.BackendManager, "stop", self._stop)

    def _register(self, fused_moe: ModuleType) -> None:
        from rtp_llm_mori.hosts.rtp_llm.strategy import RtpLlmMoriStrategy

        fused_moe.FusedMoeFactory().registry.register(RtpLlmMoriStrategy(self._build_layer))

    def _wrap_load(self, base_model: ModuleType) -> None:
        wrapt.wrap_function_wrapper(base_model.BaseModel, "load", self._load)

    def _start(self, start: Method, manager: Any, args: Any, kwargs: Any) -> None:
        start(*args, **kwargs)
        if not self._stepper.models:
            raise RuntimeError("rtp_llm_mori could not attach: this RTP-LLM loaded no model through BaseModel.load")

    def _stop(self, stop: Method, manager: Any, args: Any, kwargs: Any) -> None:
        stop(*args, **kwargs)
        with torch.inference_mode():  # as the engine's passes were, for the buffers that they made
            self._stepper.finish()

    def _load(self, load: Method, host_model: Any, args: Any, kwargs: Any) -> None:
        if self._stepper.models and not host_model.model_config.expert_num:  # a dense draft model
            load(*args, **kwargs)
            return
        if not self._stepper.models:
            config = host_model.model_config
            self._options = self._options.replace(layer_num=config.num_layers, expert_group_num=config.moe_n_group or 1)
        check_settings(host_model, for_draft(self._options) if self._stepper.models else self._options)
        load(*args, **kwargs)
        model, self._loading = self._loading, None
        if model is None:
            raise ValueError(
                f"rtp_llm_mori could not attach: {type(host_model).__name__} does not build its experts with "
                "RTP-LLM's FusedMoeFactory; start it without this launcher"
            )
        from rtp_llm_mori.hosts.rtp_llm.strategy import share_all_reduces

        share_all_reduces(host_model.py_model)
        # The host gives its KV cache whatever the driver calls free, which the replaced weights now should be.
        torch.cuda.empty_cache()
        model.factory.warmup()
        _wait_for_all(host_model.parallelism_config)
        # The engine looks up `forward` and calls it directly, so a module hook would never run.
        host_model.py_model.forward = self._stepper.add(model, host_model.py_model.forward)

    # The host builds layers in inference mode, and buffers made there could be written nowhere else.
    @torch.inference_mode(False)
    def _build_layer(self, adapter: Any, host_weights: dict[str, Tensor]) -> FusedMoe:
        weights = take_weights(host_weights)
        if self._loading is None:
            _wait_for_all(adapter.parallelism_config)
            factory = self._factory(adapter, intermediate_size=weights.gate_up.shape[1] // 2)
            self._loading = Model(factory, adapter.parallelism_config)
        layers, numbers = self._loading.layers, adapter.model_config.moe_layer_index
        number = numbers[len(layers)] if len(layers) < len(numbers) else len(layers)
        if self._stepper.models:
            number += self._options.layer_num  # a draft's, which has no row in a placement
        layers.append(self._loading.factory.create(weights, number))
        return layers[-1]

    def _factory(self, adapter: Any, intermediate_size: int) -> FusedMoeFactory:
        """A draft model of the main model's shape shares its buffers, since their passes never overlap."""
        ranks = adapter.parallelism_config
        is_partial = ranks.world_size > 1 and holds_the_same_tokens(ranks) and not is_asked_to_send(self._options)
        config = self._options.replace(
            hidden_size=adapter.hidden_size,
            intermediate_size=intermediate_size,
            expert_num=adapter.expert_num,
            moe_k=adapter.moe_k,
            tp_size=1 if is_partial else adapter.tp_size,
            partial_sums=is_partial,
            activation_dtype=str(adapter.model_config.compute_dtype).removeprefix("torch."),
            fp4_activations=quantization_of(adapter.model_config) == QUARK_MXFP4,
        )
        for model in self._stepper.models:
            if model.factory.config.to_dict() == config.to_dict():
                return model.factory
        return FusedMoeFactory(for_draft(config) if self._stepper.models else config, tp_gather=_gather_over_tp)


def _wait_for_all(ranks: Any) -> None:
    """Reading weights and compiling may take one rank far longer than `timeout_s`; the host supervises this wait."""
    if ranks.world_size > 1:
        barrier(Group.DP_AND_TP)


def _gather_over_tp(part: Tensor) -> Tensor:
    """Only the host's collectives can be captured in its graphs. There all calls of one shape share a buffer."""
    return all_gather(part, Group.TP).clone()
