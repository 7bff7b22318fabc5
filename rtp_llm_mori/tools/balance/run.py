"""Plans every layer, writes the placement file and reports on it."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rtp_llm_mori.balancing.files import PLACEMENT, check_replaceable, read_load, write_placement
from rtp_llm_mori.balancing.planner import Topology, plan
from rtp_llm_mori.balancing.replicas import Array, Replicas, imbalance
from rtp_llm_mori.config import MoeConfig, require_expert_parallelism
from rtp_llm_mori.tools.balance.plot import draw
from rtp_llm_mori.tools.balance.traffic import copies_per_token, sample_routes

_USUAL_MOE_K = 8


def balance(
    load_files: Sequence[Path], out: Path, config: MoeConfig, ranks_per_node: tuple[int, ...], topk_group: int | None
) -> None:
    load = _summed(load_files)
    layers, experts = np.flatnonzero(load.any(1)), load.shape[1]
    config = config.replace(expert_num=experts, moe_k=config.moe_k or min(_USUAL_MOE_K, experts))
    require_expert_parallelism(config, sum(ranks_per_node))
    topology = Topology(experts, config.redundant_expert, ranks_per_node, config.expert_group_num)
    routes = [sample_routes(load[layer], config, topk_group) for layer in layers]
    check_replaceable(out, PLACEMENT)

    start = time.perf_counter()
    rows = np.stack([plan(row, topology) for row in load])
    seconds = time.perf_counter() - start
    write_placement(out, rows, topology.ep_size)
    print(f"Planned {len(layers)} layers of {experts} experts for {topology.ep_size} ranks in {seconds:.2f} s.\n")

    placements = {
        "in order": [Replicas(np.arange(experts), topology.ep_size)] * len(layers),
        "placed": [Replicas(row, topology.ep_size) for row in rows[layers]],
    }
    loads = {name: np.stack(list(map(Replicas.rank_load, each, load[layers]))) for name, each in placements.items()}
    _print_figures(placements, loads, routes, ranks_per_node)
    print(f"\n{_memory(config, topology, len(layers))}{_groups(topology)}")
    draw(layers, loads, picture := out.with_name(f"{out.name}.png"))
    spares = f" --redundant_expert {config.redundant_expert}" if config.redundant_expert else ""
    print(f"Drew {picture}. Serve with: --placement_file {shlex.quote(str(out))}{spares}")


def _summed(paths: Sequence[Path]) -> Array:
    loads = [read_load(path) for path in paths]
    for path, load in zip(paths, loads, strict=True):
        if load.shape != loads[0].shape:
            shapes = f"{path} has {list(load.shape)} layers and experts, and {paths[0]} {list(loads[0].shape)}"
            raise ValueError(f"{shapes}; pass recordings of one model")
    if not (total := np.sum(loads, 0)).any():
        raise ValueError(f"{paths[0]} counts no token; record it while the model serves requests")
    return total


def _print_figures(
    placements: dict[str, list[Replicas]], loads: dict[str, Array], routes: list[Array], ranks_per_node: tuple[int, ...]
) -> None:
    from tabulate import tabulate

    def copies(ranks_per_target: int) -> list[float]:
        layers = (zip(each, routes, strict=True) for each in placements.values())
        return [float(np.mean([copies_per_token(*layer, ranks_per_target) for layer in each])) for each in layers]

    figures = {
        "busiest rank over the mean, averaged over layers": [imbalance(each).mean() for each in loads.values()],
        "the same, in the worst layer": [imbalance(each).max() for each in loads.values()],
        f"copies sent for each token (estimate, moe_k {routes[0].shape[1]})": copies(1),
    }
    if len(ranks_per_node) > 1:
        figures["nodes that each token reaches (estimate)"] = copies(ranks_per_node[0])
    print(tabulate([[name, *values] for name, values in figures.items()], ["", *placements], floatfmt=".3f"))


def _memory(config: MoeConfig, topology: Topology, layers: int) -> str:
    if not (spares := topology.spares_per_rank.max()):
        return "With no spare slots it takes no more memory."
    share = config.redundant_expert / config.expert_num
    cost = f"Spares add {share:.1%} to the experts' memory: on a rank, up to {spares} more in each of {layers} layers"
    if not (gib := 3 * config.hidden_size * config.intermediate_size * spares * layers / 2**30):
        return f"{cost}. --hidden_size and --intermediate_size give that in GiB."
    return f"{cost}, or {gib:.2f} GiB in FP8 (twice that in BF16, and about half in 4 bits)."


def _groups(topology: Topology) -> str:
    if len(topology.ranks_per_node) == 1:
        return ""
    if len(topology.domains) > 1:
        return f"\nEach of the {topology.expert_group_num} groups stays within a node."
    if topology.expert_group_num == 1:
        return "\nExperts go to any node. If the model routes by groups, pass --expert_group_num."
    return f"\nExperts go to any node, since the nodes cannot share {topology.expert_group_num} groups out whole."
