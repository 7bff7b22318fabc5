"""Closes the ways by which one request could change another in Transformers' continuous batching."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rtp_llm_mori.hosts.transformers.positions import always_scale_long, longrope_threshold
from rtp_llm_mori.serve.messages import Request

_MASKED_ATTENTION = ("sdpa", "paged|sdpa", "paged|eager")  # flash attention reads each request by itself


def fix_position_scaling(model: Any, max_model_len: int | None) -> None:
    """By default the context ends at longrope's threshold, so that every request has the short factors."""
    if max_model_len and max_model_len > (longrope_threshold(model) or max_model_len):
        always_scale_long(model)


@cache
def isolate_attention() -> None:
    """Transformers packs a batch into one sequence and adds a finite mask, which NaN and huge scores pass through."""
    functions = AttentionInterface()
    for name in filter(functions.__contains__, _MASKED_ATTENTION):
        AttentionInterface.register(name, partial(_attend_in_isolation, functions[name], name.endswith("eager")))


def _attend_in_isolation(
    attend: Callable,
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """A token that may see a NaN key or value gets NaN, and no other does. Nothing is read back from the device."""
    if "read_index" not in kwargs:  # not continuous batching
        return attend(module, query, key, value, attention_mask, **kwargs)
    paged_cache = kwargs.get("cache")  # 5.17 leaves the cache to the attention function
    if paged_cache is not None:
        stored = paged_cache.update(key, value, module.layer_idx, kwargs["read_index"], kwargs["write_index"])
        key, value = (part.transpose(0, 1)[None] for part in stored)
    if isinstance(attention_mask, dict):
        is_sliding = (getattr(module, "sliding_window", None) or 1) > 1
        attention_mask = attention_mask["sliding_attention" if is_sliding else "full_attention"]

    dtype, is_visible = query.dtype, attention_mask > torch.finfo(attention_mask.dtype).min
    is_bad = ~(key.sum((0, 1, 3), dtype=torch.float32) + value.sum((0, 1, 3), dtype=torch.float32)).isfinite()
    key, value = key.nan_to_num(0, 0, 0), value.nan_to_num(0, 0, 0)
    if is_eager and dtype == torch.float16:  # a score that overflows would turn its mask into NaN
        query, key, value = query.float(), key.float(), value.float()
    if paged_cache is not None:
        kwargs["cache"] = SimpleNamespace(update=lambda **_: (key[0].transpose(0, 1), value[0].transpose(0, 1)))
    output, _ = attend(module, query, key, value, attention_mask.where(is_visible, -torch.inf), **kwargs)
    sees_bad = (is_visible & is_bad).any(3).any(1)
    return output.to(dtype).masked_fill(sees_bad[:, :, None, None], torch.nan), None


class PrefixCacheGuard:
    """Decides which requests read cached prefixes, and which pages are kept for others."""

    def __init__(self, model: Any, requests: Mapping[str, Request], max_batch_tokens: int) -> None:
        self._requests = requests
        self._is_finite = torch.ones(max_batch_tokens, dtype=torch.bool, device=model.device)
        model.base_model.register_forward_hook(self._note)

    def watch(self, paged_cache: Any) -> None:
        search = paged_cache.search_prefix_match

        def search_if_allowed(request_id: str, prompt: list[int]) -> int:
            request = self._requests[request_id]  # a cached token has no logits to report
            return search(request_id, prompt) if request.use_prefix_cache and not request.prompt_logprobs else 0

        paged_cache.search_prefix_match = search_if_allowed

    def withhold(self, batch: Sequence[Any]) -> None:
        """Call after a forward pass. Flash attention spreads NaN to earlier tokens, whose pages others share."""
        if not any(each.complete_blocks for each in batch):
            return
        is_finite, start = self._is_finite.tolist(), 0
        for each in batch:
            end = start + each.query_length
            if not (all(is_finite[start:end]) and self._requests[each.state.request_id].use_prefix_cache):
                each.complete_blocks = type(each.complete_blocks)()  # a count in 5.17, and later a dict
            start = end

    def _note(self, module: Any, inputs: Any, outputs: Any) -> None:
        is_finite = outputs[0][0, : len(self._is_finite)].isfinite().all(-1)
        self._is_finite[: len(is_finite)] = is_finite
