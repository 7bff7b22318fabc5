"""Estimates how far tokens travel. A load does not say which experts are chosen together, so routes are drawn."""

import numpy as np

from rtp_llm_mori.balancing.replicas import Array, Replicas
from rtp_llm_mori.config import MoeConfig

_TOKENS = 128  # for each layer


def sample_routes(load: Array, config: MoeConfig, topk_group: int | None) -> Array:
    """[tokens, moe_k] experts, drawn by their load from each token's best `topk_group` groups."""
    groups = config.expert_group_num
    if not config.moe_k <= (topk_group := topk_group or groups) * len(load) // groups <= len(load):
        raise ValueError(
            f"--topk_group is {topk_group}; it must be at most --expert_group_num, {groups}, "
            f"and leave a token its {config.moe_k} experts"
        )
    scores = (load + 1e-9) / np.random.default_rng(0).exponential(size=(_TOKENS, len(load)))
    by_group = scores.reshape(_TOKENS, groups, -1)
    by_group[by_group.max(2).argsort(1).argsort(1) < groups - topk_group] = 0
    return scores.argpartition(-config.moe_k, 1)[:, -config.moe_k :]


def copies_per_token(replicas: Replicas, routes: Array, ranks_per_target: int) -> float:
    """A token goes once to each rank, or node, that is home to any of its experts."""
    targets = np.sort(replicas.ranks[replicas.homes[routes]] // ranks_per_target, 1)
    return 1 + np.count_nonzero(np.diff(targets)) / len(routes)
