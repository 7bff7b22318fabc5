"""The sizes of a rank's batch, KV cache and context."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import cache as paged_cache

from rtp_llm_mori.hosts.transformers.positions import longrope_threshold, max_positions
from rtp_llm_mori.utils.intmath import cdiv

# Tokens in a page of the cache. Requests share a prefix by whole pages, but flash attention needs 256.
_PAGE = {"cpu": 16, "cuda": 256}
_PAGE_FIELD = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"  # as in 5.17
_LAYER_TYPES = set(getattr(paged_cache, "ATTN_TYPE_TO_ALLOCATOR", ("full_attention", "sliding_attention")))
_CPU_CACHE_TOKENS = 16384  # Transformers would give most of the machine's memory to every rank
_GPU_MEMORY_SHARE = 0.8
# Each rank would capture and replay by its own batch, and a collective must be captured by all or none.
_NO_GRAPHS = "--enable_cuda_graph needs one rank, a GPU and an executor other than torch; drop the flag"


@dataclass(frozen=True)
class BatchLimits:
    """Of one rank. None takes the default for the device and the model."""

    max_batch_size: int = 64
    max_batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    enable_cuda_graph: bool = False

    def check(self, model: Any, device: torch.device, ranks: int) -> None:
        """What can be refused while the model is still on the meta device."""
        if self.enable_cuda_graph and (ranks > 1 or device.type == "cpu"):
            raise ValueError(_NO_GRAPHS)
        if others := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
            raise cannot_batch(model, f"it has {', '.join(sorted(others))} layers")
        tokens, page = self._cache_tokens(device), _PAGE[device.type]
        self.context(model, cdiv(tokens, page) * page if tokens else sys.maxsize)

    def context(self, model: Any, cache_room: int) -> int:
        """The most tokens in a prompt and its answer together."""
        positions, asked = max_positions(model) or sys.maxsize, self.max_model_len
        if asked and not 2 <= asked <= positions:
            raise ValueError(f"--max_model_len is {asked}; it must be from 2 to the model's context of {positions}")
        if cache_room < (asked or 2):
            needed = f"--max_model_len, {asked}" if asked else "a request"
            raise ValueError(f"the KV cache holds {cache_room} tokens, too few for {needed}; raise --kv_cache_tokens")
        return asked or min(cache_room, positions, longrope_threshold(model) or positions)

    def batching_config(self, model: Any) -> Any:
        factory = model.moe_factory
        self.check(model, model.device, factory.coordinator.size)
        if self.enable_cuda_graph and not all(layer.executor.capturable for layer in factory.layers):
            raise ValueError(_NO_GRAPHS)
        batch_tokens = self.max_batch_tokens or (512 if model.device.type == "cpu" else 2048)
        tokens, page = self._cache_tokens(model.device), _PAGE[model.device.type]
        pages: dict[str, Any] = {_PAGE_FIELD: page, "num_blocks": tokens and cdiv(tokens, page) + 1}
        return ContinuousBatchingConfig(
            **pages,
            max_memory_percent=_GPU_MEMORY_SHARE,
            max_batch_tokens=batch_tokens,
            max_requests_per_batch=min(self.max_batch_size, batch_tokens),
            use_cuda_graph=self.enable_cuda_graph,
            use_async_batching=False,
            disable_nccl_graph_mixing=False,
        )

    def _cache_tokens(self, device: torch.device) -> int | None:
        if self.kv_cache_tokens or device.type != "cpu":
            return self.kv_cache_tokens
        return max(_CPU_CACHE_TOKENS, self.max_model_len or 0)


def room_in(cache: Any, device: torch.device) -> int:
    """For one request, less one page, which the scheduler may allocate ahead."""
    page = _PAGE[device.type]
    if hasattr(cache, "max_single_request_tokens"):
        return cache.max_single_request_tokens - page
    return cache.num_blocks // cache.num_groups * page - page  # Transformers 5.17


def cannot_batch(model: Any, reason: str) -> ValueError:
    return ValueError(
        f"Transformers' continuous batching cannot run this {type(model).__name__} ({reason}); "
        "try a newer Transformers, or `rtp-llm-mori generate`"
    )
