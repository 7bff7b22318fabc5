from hypothesis import given, settings
from hypothesis import strategies as st

from rtp_llm_mori.spec.placement import Placement
from rtp_llm_mori.spec.plan import make_plan


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=8), st.integers(1, 4096))
def test_rounds_cover_the_longest_batch_with_little_padding(counts, chunk):
    plan = make_plan(tuple(counts), chunk)
    sizes = [each.size for each in plan.each_round()]
    assert len(sizes) == plan.rounds == -(-max(counts) // chunk)
    assert max(counts) <= sum(sizes) == plan.tokens_per_rank <= 1.25 * max(counts)
    assert plan.row_bound == len(counts) * max(sizes, default=0) <= len(counts) * chunk


def test_the_rounds_of_long_batches_expect_few_different_loads():
    plans = [make_plan((4096 * rounds + 100, other), 4096) for rounds in range(1, 20) for other in range(0, 4096, 50)]
    first_rounds = [next(plan.each_round()) for plan in plans]
    assert {each.expected_rows for each in first_rounds} == {5120, 6144, 7168, 8192}


def test_similar_batches_share_a_plan():
    assert make_plan((100, 97), 4096) == make_plan((98, 111), 4096)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 512), st.integers(1, 64))
def test_every_expert_has_one_rank_and_shares_are_even(experts, ranks):
    shares = [Placement(experts, ranks, rank).local for rank in range(ranks)]
    assert [expert for share in shares for expert in share] == list(range(experts))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
