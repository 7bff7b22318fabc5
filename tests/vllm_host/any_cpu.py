"""Lets vLLM's CUDA wheel run on any CPU: its CPU platform, with plain torch for the C++ operators that it lacks."""

from itertools import pairwise

import torch
from vllm.platforms.cpu import CpuPlatform


def store(key, value, key_cache, value_cache, slots, *_, **__):
    real = slots >= 0
    blocks, rows = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, rows] = new[: len(slots)][real]


def attend(
    query, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, tables, cap, _, sinks, *__
):
    _, kv_heads, block_size, _ = key_cache.shape
    for (start, end), length, table in zip(pairwise(starts.tolist()), lengths.tolist(), tables, strict=False):
        positions = torch.arange(length)
        keys, values = (
            cache[table[positions // block_size], :, positions % block_size]
            .repeat_interleave(query.shape[1] // kv_heads, 1)
            .float()
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        age = torch.arange(length - (end - start), length)[:, None] - positions
        scores.masked_fill_((age < 0) | ((age >= window) & (window > 0)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, end - start, 1)], -1)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


class AnyCpuPlatform(CpuPlatform):
    """It has no kernel for experts, so a model answers only if the plugin runs them all."""

    @classmethod
    def import_kernels(cls):
        operators = torch.ops._C
        operators.init_cpu_memory_env = operators.get_scheduler_metadata = lambda *_: None
        operators.cpu_attn_reshape_and_cache, operators.cpu_attention_with_kv_cache = store, attend

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass
