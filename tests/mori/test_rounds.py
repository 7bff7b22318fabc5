"""What an executor is shown in a round on MoRI."""

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.utils.errors import PeerError
from tests.mori import double
from tests.mori.layers import Layer, small_config
from tests.ranks import run_ranks

pytestmark = double.needs_wheel


def what_the_executor_sees():
    double.install()
    with FusedMoeFactory(small_config(max_tokens_per_rank=512)) as factory:
        with torch.inference_mode():
            layer = Layer(factory)
        seen, executor = [], layer.moe.executor
        run = executor.run
        executor.run = lambda rows, out, pairs: (seen.append((rows, out)), run(rows, out, pairs))
        assert layer.works(3) and layer.works(8 * dist.get_rank())
        assert [(len(rows.x), len(rows.weights), len(rows.ids), len(out)) for rows, out in seen] == [
            (6,) * 4,
            (16,) * 4,
        ]
        heap = double.native.heap
        assert not any(0 <= part.data_ptr() - heap.base < heap.size for rows, _ in seen for part in rows[:3])
        moris_own = layer.moe.router._op.get_registered_combine_input_buffer(torch.bfloat16)
        assert {out.data_ptr() for _, out in seen} == {moris_own.data_ptr()}
        assert double.machine.launches[-1][0] == "EpCombineIntraNodeKernel_bf16_p2p"


def test_it_sees_a_copy_of_only_the_rows_that_can_arrive_and_writes_straight_into_moris_buffer():
    run_ranks(2, what_the_executor_sees)


def with_different_counts(machine, format):
    double.install(**machine)
    factory = FusedMoeFactory(small_config(max_tokens_per_rank=16))
    layer, tokens = Layer(factory, format), (1, 16)[dist.get_rank()]
    x, weights, ids = layer.batch(16)
    layer.moe(x, weights, torch.zeros_like(ids))  # it leaves results that look valid in rank 0's buffer
    ids[:], ids[::2] = 7, 0
    x, weights, ids = x[:tokens], weights[:tokens], ids[:tokens]
    with pytest.raises(PeerError, match="plan has room for"), factory, factory.step(counts=[tokens] * 2):
        out = layer.moe(x, weights, ids)
    assert out[::2].isnan().all() and layer.is_right((x[1::2], weights[1::2], ids[1::2]), out[1::2])


@pytest.mark.parametrize("format", ["bf16", "fp16"])
@pytest.mark.parametrize("machine", [{}, {"ranks_per_node": 1}], ids=["one node", "two nodes"])
def test_more_rows_than_the_plan_allows_is_nan_for_each_of_them_and_an_error_on_every_rank(machine, format):
    run_ranks(2, with_different_counts, machine, format)
