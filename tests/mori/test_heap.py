"""The heap's size, who may share it, and its end."""

import atexit
import logging
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.formats import Quantization
from rtp_llm_mori.routers.mori import heap
from rtp_llm_mori.routers.mori.buffers import MIB
from rtp_llm_mori.utils.errors import PeerError
from tests.mori import double
from tests.mori.double import native
from tests.mori.layers import Layer, small_buffers, small_config
from tests.ranks import run_ranks, try_ranks

pytestmark = double.needs_wheel
DEEPSEEK = {"hidden_size": 7168, "expert_num": 256, "moe_k": 8}


def allocated_by_an_op(buffers):
    """By the double's list of buffers, which is written apart from the formula."""
    handle = mock.Mock(across_nodes=buffers.nodes > 1)
    handle.config = native.EpDispatchCombineConfig(**vars(buffers.op_config()))
    return sum(-(-size // 256) * 256 for size in native.EpDispatchCombineHandle._sizes(handle).values())


def formula_against_allocations():
    double.install()
    for nodes in ((1,), (3,), (8,), (8, 8), (4, 4, 4, 4)):
        for tokens in (1, 100, 4096):
            for dtype in (torch.bfloat16, torch.float16):
                for wire in (None, *Quantization):
                    buffers = small_buffers(nodes, wire, dtype=dtype, max_tokens_per_rank=tokens, **DEEPSEEK)
                    assert 0 <= buffers.heap_bytes - allocated_by_an_op(buffers) < 3 * MIB


def test_the_formula_covers_what_an_op_allocates_and_little_more():
    run_ranks(1, formula_against_allocations)


def test_a_users_heap_that_cannot_hold_32_ranks_is_refused_with_the_figure(monkeypatch):
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "4G")
    buffers = small_buffers((8,) * 4, max_tokens_per_rank=16384, **DEEPSEEK)
    assert buffers.heap_bytes > 14 << 30
    with pytest.raises(ValueError, match=f"is 4G, which is too small.* at least {buffers.heap_bytes // MIB + 1}M"):
        heap._heap_size(buffers)


@pytest.mark.parametrize(("text", "size"), [("6G", 6 << 30), ("512MB", 512 << 20), ("1gib", 1 << 30), ("9999999",) * 2])
def test_heap_sizes_are_read_as_mori_reads_them(monkeypatch, text, size):
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", text)
    assert heap._heap_size(small_buffers()) == int(size)


def test_a_size_that_mori_would_misread_is_refused(monkeypatch):
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "1.5G")
    with pytest.raises(ValueError, match="whole number"):
        heap._heap_size(small_buffers())


def factories_come_and_go():
    double.install()
    with FusedMoeFactory(small_config()) as outer:
        layers = [Layer(outer), Layer(outer, "fp32")]
        before = dict(native.heap.blocks)
        for chunk in (3, 50):
            with FusedMoeFactory(small_config(max_tokens_per_rank=chunk)) as inner:
                layer = Layer(inner)
                assert all(each.works() for each in (layer, *layers))
                kept = layer.moe(*(batch := layer.batch(5)))
            inner.close()
            assert native.heap.blocks == before
        assert layer.is_right(batch, kept)
        with pytest.raises(RuntimeError, match="it was closed"):
            layer.works()
    assert len(native.heap.blocks) == 1
    assert "MORI_SHMEM_HEAP_SIZE" not in os.environ
    atexit._run_exitfuncs()
    assert native.heap is None


def test_factories_share_the_heap_and_free_their_part_on_closing():
    run_ranks(2, factories_come_and_go)


def one_rank_closes_cleanly_and_the_other_does_not():
    double.install()
    factory = FusedMoeFactory(small_config())
    layer = Layer(factory)
    x, weights, ids = layer.batch(2)
    with pytest.raises((ValueError, PeerError)):
        try:
            with factory.step(2):
                layer.moe(x if dist.get_rank() else x.float(), weights, ids)
        finally:
            factory.close()
    with FusedMoeFactory(small_config(max_tokens_per_rank=9)) as second:
        assert Layer(second).works()
        return native.heap.blocks


def test_the_heap_stays_symmetric_after_a_factory_fails():
    first, second = run_ranks(2, one_rank_closes_cleanly_and_the_other_does_not)
    assert first == second


def the_users_heap_fills_up():
    double.install()
    config, needed = small_config(max_tokens_per_rank=4096), small_buffers(max_tokens_per_rank=4096)
    figure = needed.heap_bytes // MIB + 1
    os.environ["MORI_SHMEM_HEAP_SIZE"] = f"{figure}M"
    with FusedMoeFactory(config) as first, FusedMoeFactory(config) as second:
        layer = Layer(first)
        with pytest.raises(ValueError, match=f"no room.* at least {2 * figure - 1}M$"):
            Layer(second)
        assert layer.works()


def test_the_stated_figure_suffices_and_a_full_heap_is_an_error_that_spares_other_factories():
    run_ranks(2, the_users_heap_fills_up)


def the_host_starts_the_heap():
    double.install()
    import mori.shmem

    torch._C._distributed_c10d._register_process_group("host", dist.group.WORLD)
    with mock.patch.dict(os.environ, MORI_SHMEM_HEAP_SIZE="4M"):
        mori.shmem.shmem_torch_process_group_init("host")
    alone = dist.new_subgroups(1)[0]
    with pytest.raises(ValueError, match=f"host started MoRI's heap as rank {dist.get_rank()} of 2"):
        Layer(FusedMoeFactory(small_config(), alone))
    with pytest.raises(ValueError, match=r"at least \d+M, plus what the host keeps"):
        Layer(FusedMoeFactory(small_config(max_tokens_per_rank=8192)))
    with FusedMoeFactory(small_config()) as factory:
        assert Layer(factory).works()
    atexit._run_exitfuncs()
    assert mori.shmem.shmem_finalize() == 0  # would abort had we finalised it
    with pytest.raises(RuntimeError, match="cannot safely start twice"):
        Layer(FusedMoeFactory(small_config()))


def test_a_hosts_heap_is_checked_used_and_left_running():
    run_ranks(2, the_host_starts_the_heap)


def two_groups():
    double.install()
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    with FusedMoeFactory(small_config(), group) as factory:
        layer = Layer(factory)
        assert all(layer.works(5) for _ in range(1 + dist.get_rank() % 2))
    with pytest.raises(ValueError, match="a process has only one"):
        Layer(FusedMoeFactory(small_config()))


def test_groups_may_be_subsets_of_the_world_and_run_at_their_own_pace():
    run_ranks(4, two_groups)


def only_one_group_builds():
    double.install()
    alone = dist.new_subgroups(1)[0]
    if dist.get_rank():
        threading.Event().wait()
    with pytest.raises(PeerError, match="every process of the job must"):
        Layer(FusedMoeFactory(small_config(timeout_s=0.5), alone))
    return "raised"


def test_a_process_that_never_builds_its_layer_is_an_error_and_no_hang():
    assert try_ranks(2, only_one_group_builds, expendable=[1])[0].value == "raised"


def a_rank_has_no_compiler():
    double.install()
    if dist.get_rank():
        mock.patch("mori.jit.core.compile_genco", side_effect=FileNotFoundError("hipcc")).start()
    with pytest.raises(Exception, match="could not compile"), mock.patch("warnings.warn"):
        Layer(FusedMoeFactory(small_config()))


def test_a_failed_compile_on_one_rank_raises_on_all():
    run_ranks(2, a_rank_has_no_compiler)


def exit_with_a_kernel_spinning(log):
    double.install()
    logging.basicConfig(filename=log, force=True)
    with pytest.raises(KeyError), FusedMoeFactory(small_config()) as factory:
        Layer(factory)
        raise KeyError
    torch.cpu.synchronize, heap._GRACE_S = lambda device: threading.Event().wait(), 0.1
    atexit._run_exitfuncs()


def test_exit_after_an_error_does_not_wait_for_a_spinning_kernel(tmp_path):
    (outcome,) = try_ranks(1, exit_with_a_kernel_spinning, tmp_path / "log")
    assert (outcome.error, outcome.exit_code) == (None, 1)
    assert "still waits for a lost rank" in (tmp_path / "log").read_text()
