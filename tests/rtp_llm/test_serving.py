"""The plugin inside a host's ranks, from loading to stopping."""

import gc
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori import FakeBalanceExpert, FusedMoeFactory, PeerError
from rtp_llm_mori.comm.communicator import Communicator
from tests.ranks import run_ranks
from tests.reference import tolerance
from tests.rtp_llm.scenario import Checkpoint, Scenario
from tests.rtp_llm.servers import started, unstarted

pytestmark = pytest.mark.usefixtures("host")
CLOSE = tolerance("bf16")


def counted(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _formats(scenario):
    manager = started(scenario)
    models = range(len(manager.models))
    errors = [manager.run(5 + dist.get_rank(), model) for model in models]
    cases = [manager.layers(model)[0].case for model in models]
    manager.stop()
    return errors, [(case.format.name, case.config.fp4_activations) for case in cases]


@pytest.mark.parametrize(
    ("arch", "formats"),
    [("gfx950", ("bf16", "fp16", "mxfp4", "fp8_block", "fp8_channel")), ("gfx942", ("fp8_block", "fp8_channel"))],
)
def test_weights_are_taken_as_the_rocm_loader_leaves_them(arch, formats):
    # At a width of 128 the second matrix's MXFP4 scales are padded, and the first's are not.
    scenario = Scenario(dp_size=2, arch=arch, checkpoints=tuple(Checkpoint(format, depth=1) for format in formats))
    for errors, kinds in run_ranks(2, _formats, scenario):
        assert all(error < CLOSE for error in errors)
        assert kinds == [(format, format == "mxfp4") for format in formats]


def _copies():
    manager = unstarted(Scenario(checkpoints=(Checkpoint("mxfp4"),)))
    model, loaded = manager.models[0], []

    def load_and_watch(device, load=model._load):
        load(device)
        loaded.extend(weakref.ref(tensor) for layer in model.weight for tensor in layer.values())

    model._load = load_and_watch
    manager.start()
    gc.collect()
    assert len(loaded) == 8 and not any(tensor() is not None for tensor in loaded)
    assert not any(tensor.untyped_storage().nbytes() for layer in model.weight for tensor in layer.values())
    assert [layer.num_local_experts for layer in model.py_model.layers] == [4, 4]


def test_the_host_keeps_no_copy_of_the_experts():
    run_ranks(1, _copies)


def _passes(scenario, batches):
    manager = started(scenario, max_tokens_per_rank=4)
    group = dist.get_rank() // scenario.attention_tp_size
    with counted(Communicator, "all_gather") as gathers:
        errors = [manager.run(batch[group]) for batch in batches]
    control = manager.layers()[0]._steps._coordinator._control if scenario.world_size > 1 else None
    exchanges = sum(call.args[0] is control for call in gathers.call_args_list)
    manager.stop()
    return errors, exchanges


@pytest.mark.parametrize(
    ("scenario", "batches", "exchanges_per_pass"),
    [
        pytest.param(Scenario(), [(1,), (9,)], 0, id="one rank"),
        pytest.param(Scenario(tp_size=2), [(1,), (7,), (41,)], 0, id="tp2"),
        pytest.param(Scenario(dp_size=2), [(1, 1), (41, 1), (0, 9)], 1, id="dp2"),
        pytest.param(Scenario(tp_size=2, dp_size=2), [(1, 19), (8, 1)], 1, id="tp2 dp2"),
        pytest.param(Scenario(tp_size=2, context_parallel=True), [(6, 6), (2, 9)], 1, id="context parallel"),
    ],
)
def test_a_pass_is_one_step_however_many_layers_and_chunks(scenario, batches, exchanges_per_pass):
    for errors, exchanges in run_ranks(scenario.world_size, _passes, scenario, batches):
        assert all(error < CLOSE for error in errors)
        assert exchanges == exchanges_per_pass * len(batches)


def _collectives(scenario):
    manager = started(scenario)
    with counted(dist, "all_reduce") as sums, counted(Communicator, "all_gather") as gathers:
        return manager.run(7), sums.call_count, gathers.call_count, manager.layers()[0].router.name


@pytest.mark.parametrize(("format", "shared"), [("bf16", False), ("bf16", True), ("fp16", False)])
def test_tensor_parallel_ranks_pay_for_one_collective_a_layer(format, shared):
    checkpoint = Checkpoint(format, has_shared_expert=shared)
    for error, *rest in run_ranks(
        2, _collectives, Scenario(tp_size=2, checkpoints=(checkpoint,), enable_cuda_graph=True)
    ):
        assert error < CLOSE
        assert rest == [checkpoint.depth, 0, "local"]


def _placed(scenario, file):
    manager = started(scenario, placement_file=str(file))
    layers = [*manager.layers(0), *manager.layers(1)]
    return [manager.run(9, model) for model in (0, 1)], [layer.number for layer in layers]


@pytest.mark.parametrize("ranks", [{"tp_size": 2}, {"dp_size": 2}], ids=str)
def test_layers_take_their_own_rows_of_a_placement_and_a_draft_none(tmp_path, ranks):
    (file := tmp_path / "placement.json").write_text('{"physical_to_logical_map": [[0,1,2,3], [3,0,2,1], [1,2,3,0]]}')
    scenario = Scenario(checkpoints=(Checkpoint(), Checkpoint(depth=1, seed=1)), **ranks)
    for errors, numbers in run_ranks(2, _placed, scenario, file):
        assert max(errors) < CLOSE
        assert numbers == [1, 2, 4]


def _rounds():
    manager = started(Scenario(dp_size=2), ["--concurrency_limit", "32"])
    with counted(type(manager.layers()[0].router), "dispatch") as dispatch:
        assert manager.run(100) < CLOSE
    return dispatch.call_count


def test_chunks_do_not_follow_concurrency_limit():
    assert run_ranks(2, _rounds) == [Checkpoint.depth] * 2


def _fake_balance():
    def balanced(hidden, config):
        weights, ids = torch.empty(len(hidden), config.moe_k), torch.empty(len(hidden), config.moe_k, dtype=torch.int32)
        FakeBalanceExpert(config.expert_num, config.moe_k, dist.get_rank(), 2, 2)(ids, weights)
        return weights, ids

    return started(Scenario(dp_size=2)).run(7, routing=balanced)


def test_fake_balance_works_though_the_host_lacks_it(monkeypatch):
    monkeypatch.setenv("FAKE_BALANCE_EXPERT", "1")
    assert all(error < CLOSE for error in run_ranks(2, _fake_balance))


def _speculate(draft):
    manager = started(Scenario(dp_size=2, checkpoints=(Checkpoint(), draft)))
    cycle = [(3, 0), (1, 1), (1, 1)]
    # Rank 1 hears the signal to stop first, and rank 0 still needs its experts for two more cycles.
    errors = [manager.run(tokens, model) for tokens, model in cycle * (1 if dist.get_rank() else 3)]
    routers = {id(layer.router) for model in (0, 1) for layer in manager.layers(model)}
    manager.stop()
    with pytest.raises(RuntimeError, match="it was closed"):
        manager.layers()[0].idle()
    return errors, len(routers)


@pytest.mark.parametrize(
    ("draft", "routers"),
    [
        pytest.param(Checkpoint(depth=1, seed=1), 1, id="same shape"),
        pytest.param(Checkpoint(depth=1, experts=6, width=64), 2, id="another shape"),
        pytest.param(Checkpoint(experts=0), 1, id="dense"),
    ],
)
def test_draft_models_run_and_a_stopped_rank_serves_the_rest(draft, routers):
    for errors, routers_made in run_ranks(2, _speculate, draft):
        assert all(error < CLOSE for error in errors)
        assert routers_made == routers


def _different_models():
    manager = started(Scenario(dp_size=2, checkpoints=(Checkpoint(depth=1), Checkpoint(depth=1, seed=1))))
    with pytest.raises(PeerError, match=r"they run models \[0, 1\]"):
        manager.run(2, model=dist.get_rank())


def test_ranks_that_run_different_models_raise():
    run_ranks(2, _different_models)


def _only_one_stops():
    manager = started(Scenario(dp_size=2))
    if dist.get_rank():
        manager.layers()[0].case.config.timeout_s = 0.2  # shortens the serving, and not the links' patience
        manager.stop()
        return
    with pytest.raises(PeerError, match="rank 1 left: its server is stopping"):
        while True:
            manager.forward(manager.batch(1))
            time.sleep(0.01)


def test_a_stopped_rank_does_not_serve_for_ever():
    run_ranks(2, _only_one_stops)


def _partner_never_stops():
    manager = started(Scenario(tp_size=2))
    if dist.get_rank() == 0:
        manager.stop()
    dist.barrier()  # the partner is in one of the host's collectives
    return manager.stopped


def test_stopping_never_waits_for_a_tensor_parallel_partner():
    assert run_ranks(2, _partner_never_stops, deadline_s=25) == [True, False]


def _slow_loader():
    manager, times = unstarted(Scenario(dp_size=2)), {}
    model = manager.models[0]

    def read_slowly(device, load=model._load):
        time.sleep(0.3 * dist.get_rank())
        load(device)
        times["read"] = time.monotonic()

    def build(*args, init=FusedMoeFactory.__init__, **kwargs):
        times["timeout applies"] = time.monotonic()
        init(*args, **kwargs)

    model._load = read_slowly
    with mock.patch.object(FusedMoeFactory, "__init__", build):
        manager.start()
    return times


def test_the_timeout_starts_only_when_every_rank_has_read_its_weights():
    quick, slow = run_ranks(2, _slow_loader)
    assert quick["timeout applies"] >= slow["read"]
