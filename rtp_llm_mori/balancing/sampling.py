"""Routing drawn from a recorded load."""

import numpy as np

from rtp_llm_mori.balancing.replicas import Array


def draw_ids(load: Array, tokens: int, moe_k: int, seed: int = 0) -> Array:
    """[tokens, moe_k] by systematic sampling: each expert has its recorded chance, and no token has one twice."""
    if (used := np.count_nonzero(load)) < moe_k:
        raise ValueError(f"a layer's load has {used} experts in use, and moe_k is {moe_k}; record it on this model")
    chance = moe_k * load / load.sum()
    while chance.max() > 1:  # a token can choose an expert only once, so the others get the excess
        certain = chance >= 1
        chance = np.where(certain, 1, chance * (moe_k - certain.sum()) / max(chance[~certain].sum(), 1e-300))
    random = np.random.default_rng(seed)
    order = random.permuted(np.broadcast_to(np.arange(len(load)), (tokens, len(load))), axis=1)
    passed = np.ceil(chance[order].cumsum(1) - random.uniform(1e-6, 1 - 1e-6, (tokens, 1)))
    return order[np.diff(passed, prepend=0) > 0].reshape(tokens, moe_k)
