"""Planning a placement, improving one in use, and the `balance` command."""

import json
import random
import re

import numpy as np
import pytest

from rtp_llm_mori import MoeConfig, check_placement
from rtp_llm_mori.balancing.files import write_load
from rtp_llm_mori.balancing.moves import MOST_STAGED, improve
from rtp_llm_mori.balancing.planner import Topology, plan
from rtp_llm_mori.balancing.replicas import Replicas, imbalance
from rtp_llm_mori.balancing.sampling import draw_ids
from rtp_llm_mori.cli.main import main


def skewed(experts, seed=0):
    return np.random.default_rng(seed).lognormal(10, 0.8, experts).round()


def busiest(experts, load, ranks):
    return imbalance(Replicas(experts, ranks).rank_load(load))


def test_any_plan_or_improvement_keeps_every_expert():
    for seed in range(150):
        draw = random.Random(seed)
        groups, nodes = draw.choice([1, 2, 4]), tuple(draw.randint(1, 4) for _ in range(draw.randint(1, 3)))
        topology = Topology(groups * draw.randint(1, 12), draw.choice([0, 1, 3, 9]), nodes, groups)
        load, drifted = (skewed(topology.expert_num, seed + n) ** draw.choice([0, 1, 3]) for n in (0, 1))
        replicas = Replicas(plan(load * draw.choice([0, 1, 1]), topology), topology.ep_size)
        assert len(replicas.experts) == topology.expert_num + topology.redundant_expert
        assert set(replicas.experts) == set(range(topology.expert_num))
        homes = np.bincount(replicas.ranks[replicas.homes], minlength=topology.ep_size)
        assert (homes == topology.homes_per_rank).all()
        assert replicas.rank_load(load).sum() == pytest.approx(load.sum())
        if found := improve(replicas, drifted, topology.domains):
            assert set(found[1]) == set(range(topology.expert_num))
            assert np.bincount(replicas.ranks, found[1] != replicas.experts).max() <= MOST_STAGED
            assert busiest(found[1], drifted, topology.ep_size) < imbalance(replicas.rank_load(drifted))


def test_a_plan_levels_the_ranks_and_a_layer_without_load_stays_in_order():
    load, topology = skewed(256), Topology(256, 0, (8,))
    assert busiest(np.arange(256), load, 8) > 1.15
    assert busiest(plan(load, topology), load, 8) < 1.005
    assert plan(0 * load, topology).tolist() == list(range(256))


def test_an_expert_heavier_than_a_rank_gets_the_spares():
    load = skewed(64)
    load[5] = load.sum() / 2
    experts = plan(load, Topology(64, 8, (8,)))
    assert busiest(experts, load, 8) < 1.05 and (experts == 5).sum() >= 3


def test_spares_link_all_ranks_in_a_ring():
    replicas = Replicas(plan(skewed(256), Topology(256, 8, (8,))), 8)
    assert sorted(zip(replicas.flow.argmax(1), replicas.flow.argmin(1), strict=True)) == [
        (rank, (rank + 1) % 8) for rank in range(8)
    ]


def test_groups_stay_within_a_node_when_planned_and_when_improved():
    topology = Topology(64, 8, (4, 4), expert_group_num=8)
    planned = plan(skewed(64), topology)
    _, improved = improve(Replicas(planned, 8), skewed(64, 1), topology.domains)
    for experts in (planned, improved):
        first, second = (set(node // 8) for node in np.split(experts, 2))
        assert len(first) == len(second) == 4 and not first & second


def test_moves_are_few_and_only_made_when_worth_it():
    in_order, domains = Replicas(np.arange(32), 4), [np.arange(4)]
    load = np.full(32, 1e5)
    load[:2] = 1.1e5
    assert improve(in_order, load, domains) is None  # 2% is too little
    load[:2], load[8:10] = 2e5, 0
    assert improve(in_order, load / 1e5, domains) is None  # so few tokens say nothing
    gain, experts = improve(in_order, load, domains)
    assert (experts != in_order.experts).sum() == 2 and gain == 2e5


def test_a_spare_is_given_to_an_expert_that_has_become_heavy():
    topology, load = Topology(16, 4, (4,)), np.full(16, 1e4)
    replicas = Replicas(plan(load, topology), 4)
    load[heavy := replicas.spare_counts.argmin()] = 2e5
    _, experts = improve(replicas, load, topology.domains)
    assert (experts == heavy).sum() > 1 and busiest(experts, load, 4) < 1.2


def test_drawn_ids_have_the_recorded_chances_and_no_repeats():
    load = np.array([0, 1000, 40, 30, 20, 10.0])  # no token can choose the second as often as that
    ids = draw_ids(load, 4000, 3)
    assert all(len(set(row)) == 3 for row in ids.tolist())
    assert np.bincount(ids.ravel()) / 4000 == pytest.approx([0, 1, 0.8, 0.6, 0.4, 0.2], abs=0.03)
    with pytest.raises(ValueError, match="5 experts in use, and moe_k is 6"):
        draw_ids(load, 1, 6)


def test_the_command_writes_a_placement_and_reports_on_it(tmp_path, capsys):
    load, out = np.stack([np.zeros(64), skewed(64), skewed(64, 1)]), tmp_path / "placement.json"
    write_load(tmp_path / "load.json", load)
    flags = "--ep_size 8 --nodes 2 --redundant_expert 8 --expert_group_num 8 --topk_group 2 --moe_k 4"
    sizes = "--hidden_size 8192 --intermediate_size 8192"
    assert main(f"balance --load_file {tmp_path}/load.json --out {out} {flags} {sizes}".split()) == 0

    rows = check_placement(MoeConfig(expert_num=64, layer_num=3, redundant_expert=8, placement_file=str(out)), 8)
    assert json.loads(out.read_text())["physical_to_logical_map"] == rows.tolist()
    said = capsys.readouterr().out
    before, after = map(float, re.search(r"averaged over layers +(\S+) +(\S+)", said).groups())
    in_order = load[1:].reshape(2, 8, 8).sum(2)
    assert before == pytest.approx((in_order.max(1) / in_order.mean(1)).mean(), abs=1e-3) and after < 1.1
    copies_before, copies_after = map(float, re.search(r"moe_k 4\) +(\S+) +(\S+)", said).groups())
    assert copies_before <= 2 < copies_after <= 4
    assert "add 12.5%" in said and "0.38 GiB" in said and "stays within a node" in said
    assert (tmp_path / "placement.json.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ep_size 1", "nothing to balance"),
        ("--ep_size 4 --nodes 3", "must divide --ep_size"),
        ("--ep_size 2 --expert_group_num 3", "must divide expert_num"),
        ("--ep_size 2 --topk_group 2", "at most --expert_group_num"),
        ("--ep_size 2 --redundant_expert 9", "already holds every expert"),
        ("--ep_size 2 --out load.json", "name another file"),
        ("--ep_size 2 --load_file empty.json", "counts no token"),
        ("--ep_size 2 --load_file load.json empty.json", "recordings of one model"),
    ],
)
def test_the_command_refuses_bad_input_and_writes_nothing(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    write_load(tmp_path / "load.json", skewed(8)[None])
    write_load(tmp_path / "empty.json", np.zeros((2, 8)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(f"balance --load_file load.json --out out.json {flags}".split()) == 1
    assert re.search(cause, capsys.readouterr().err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
