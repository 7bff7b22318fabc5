"""`from_pretrained`: a Transformers model whose experts are sharded over the ranks."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.utils import logging

from rtp_llm_mori import Coordinator, FusedMoe, FusedMoeFactory, Group, MoeConfig, agree_on_checkpoint, with_heartbeat
from rtp_llm_mori.formats import MXFP4
from rtp_llm_mori.formats.fp8 import Fp8
from rtp_llm_mori.hosts.transformers.checkpoint import check_scaled, list_tensors
from rtp_llm_mori.hosts.transformers.dense import load_dense, without_unused
from rtp_llm_mori.hosts.transformers.description import activation_fields, experts_schemes
from rtp_llm_mori.hosts.transformers.experts import StoredExperts, claim_experts
from rtp_llm_mori.hosts.transformers.families import call_order, serve_skipped_experts, untie_experts
from rtp_llm_mori.hosts.transformers.gates import fuse_gate
from rtp_llm_mori.hosts.transformers.hub import ModelFiles
from rtp_llm_mori.hosts.transformers.meta_model import build_meta_model
from rtp_llm_mori.hosts.transformers.model_config import experts_modules, layer_fields, layer_numbers
from rtp_llm_mori.hosts.transformers.quant_config import QuantConfig
from rtp_llm_mori.hosts.transformers.quant_rules import Scheme
from rtp_llm_mori.hosts.transformers.stepping import drain_after_generate, step_each_forward


class ShardedExperts(nn.Module):
    """Takes the place of the host's experts module."""

    def __init__(self, moe: FusedMoe) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.moe(hidden_states, top_k_weights, top_k_index)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    device: torch.device | str | int | None = None,
    quantize: str | None = None,
    group: Group = None,
    before_weights: Callable[[Any], object] | None = None,
    **fields: Any,
) -> Any:
    """Load a model from a folder or the Hub. Every rank of `group` calls this, and reads only its own experts.

    `device` defaults to the current GPU, or else the CPU. `quantize="mxfp4"` quantises the experts as they
    are read. `before_weights` is given the model on the meta device; what it raises on one rank stops all,
    before any weight is read. The other keywords are `MoeConfig` fields. The factory is `model.moe_factory`.
    """
    with _preparing_together(group, fields):
        options, device = MoeConfig.from_env(**fields), _device(device)
        files = ModelFiles(name_or_path)
        quant_config, model = QuantConfig.read(files), build_meta_model(files, dtype)
        modules = experts_modules(model)
        if not modules:
            raise ValueError(
                f"{files.name} is a {type(model).__name__}, which is dense or does not use Transformers' "
                "standard experts module; pass a mixture-of-experts model that does"
            )
        (found, own_fields), schemes = layer_fields(modules), experts_schemes(model, quant_config)
        tied = untie_experts(model, modules)
        numbers, numbering = layer_numbers({path: it for path, it in modules.items() if path not in tied})
        config = _configure(options, fields, found | numbering, model.config.dtype, schemes.values())
        _check_quantization(quantize, schemes.values(), config, device)
        layers = {
            path: StoredExperts(path, modules[path], schemes[path].weights, own_fields[path] | {"layer": number})
            for path, number in numbers.items()
        }
        if before_weights:
            before_weights(model)

    with ExitStack() as on_failure:
        factory = on_failure.enter_context(FusedMoeFactory(config, group))
        _load_weights(model, layers, files, quant_config, factory, device, bool(quantize))
        on_failure.pop_all()
    model.moe_factory, factory.call_order = factory, call_order(model.config, factory.layers)
    model.save_pretrained = _refuse_saving
    for path, source in tied.items():
        model.set_submodule(path, model.get_submodule(source))
    step_each_forward(model, layers, factory)
    if tied:
        step_each_forward(model, tied, factory)
    if factory.coordinator.size > 1:
        serve_skipped_experts(model)
    drain_after_generate(model, factory)
    return model.requires_grad_(False)


@contextmanager
def _preparing_together(group: Group, fields: dict[str, Any]) -> Iterator[None]:
    """There is no factory before the model's shape is known, and yet one rank's error must reach all."""
    timeout_s = MoeConfig().timeout_s
    with suppress(TypeError, ValueError):  # the block raises it again, for all to hear
        timeout_s = MoeConfig.from_env(**fields).timeout_s
    coordinator = Coordinator(group, timeout_s)
    try:
        with with_heartbeat(coordinator, "reading the model's config"):
            yield
    finally:
        coordinator.leave("it has read the model's config")


def _device(asked: torch.device | str | int | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    with suppress(RuntimeError, TypeError):
        device = torch.device(asked)
        if device.type == "cpu":
            return torch.device("cpu")
        if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
            return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    raise ValueError(
        f"device is {asked!r}; pass cpu, or one of this machine's {torch.cuda.device_count()} GPUs as cuda:N"
    )


def _configure(
    options: MoeConfig, given: dict[str, Any], found: dict[str, Any], dtype: torch.dtype, schemes: Collection[Scheme]
) -> MoeConfig:
    found = found | {"activation_dtype": str(dtype).removeprefix("torch.")}
    for name in given.keys() & found.keys():
        if getattr(options, name) != found[name]:
            raise ValueError(f"{name} is {given[name]!r} and the model's is {found[name]!r}; leave it out")
    # Activations are rounded only if every MXFP4 layer was made for it, or the user asks.
    allowed = [activation_fields(scheme) for scheme in schemes if scheme.weights == MXFP4]
    rounding = {name for name in activation_fields(Scheme()) if allowed and all(it[name] for it in allowed)}
    return options.replace(**found, **dict.fromkeys(rounding - given.keys(), True))


def _check_quantization(
    quantize: str | None, schemes: Collection[Scheme], config: MoeConfig, device: torch.device
) -> None:
    if quantize is not None and str(quantize).lower() != "mxfp4":
        raise ValueError(f"quantize is {quantize!r}; pass 'mxfp4', or None to keep the checkpoint's format")
    if quantize and (other := next((it.weights for it in schemes if it.weights not in (None, MXFP4)), None)):
        raise ValueError(
            f"quantize needs unquantised weights, and this checkpoint is {other.name.upper()}; leave it out"
        )
    weights_only = any(isinstance(it.weights, Fp8) and not it.activations for it in schemes)
    if weights_only and device.type == "cuda" and config.executor.lower() != "torch":
        raise ValueError(
            "this checkpoint has FP8 weights for unquantised activations (its input_activations or input_tensors is "
            "null), and the GPU kernels would quantise them; use a checkpoint made for that, or set executor to torch"
        )


def _load_weights(
    model: Any,
    layers: dict[str, StoredExperts],
    files: ModelFiles,
    quant_config: QuantConfig,
    factory: FusedMoeFactory,
    device: torch.device,
    to_mxfp4: bool,
) -> None:
    coordinator = factory.coordinator
    with with_heartbeat(coordinator, "finding the weights"):
        shards = files.weight_files()
    agree_on_checkpoint(coordinator, [*files.config_files(), *shards])
    with with_heartbeat(coordinator, "loading the dense layers"):
        tensors = without_unused(model, list_tensors(shards, quant_config))
        check_scaled(tensors.values())
        claim_experts(model, layers, tensors)
        load_dense(model, experts_modules(model).values(), tensors, device)
    quiet = coordinator.rank > 0 or not logging.is_progress_bar_enabled()
    for layer in (bar := tqdm(layers.values(), "Loading experts", unit="layer", disable=quiet)):
        with with_heartbeat(coordinator, f"reading {layer.path}"):
            weights = layer.read(factory.local_experts, model.config.dtype, device, to_mxfp4)
        if not factory.layers:
            bar.clear()  # the factory is about to log its strategy
        try:
            model.set_submodule(layer.path, ShardedExperts(factory.create(weights, **layer.options)).eval())
        except ValueError as error:
            raise ValueError(f"{layer.path}: {error}") from None
        del weights  # an executor that repacks them has its own copy
        bar.set_postfix_str("compiling kernels")
        with with_heartbeat(coordinator, f"compiling {layer.path}"):
            factory.layers[-1].warmup()
            fuse_gate(model.get_submodule(layer.path.rpartition(".")[0]), layer.module.config)
        bar.set_postfix_str("")


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("this model holds one rank's experts, repacked, so it cannot be saved; copy its checkpoint")
