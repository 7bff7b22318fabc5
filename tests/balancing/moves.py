"""Placements that no planner would make: a rank may hold an expert twice, and any slot may be a home."""

import numpy as np


def shuffled(config, draw):
    experts = [*range(config.expert_num), *draw.choices(range(config.expert_num), k=config.redundant_expert)]
    return np.array(draw.sample(experts, len(experts)))


def move_at_random(factory, moe, draw):
    """`draw` must be alike on all ranks."""
    factory._balancer.mover.move(moe, shuffled(factory.config, draw))
