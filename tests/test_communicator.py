"""NCCL's abort waits for every graph that captured the communicator. The shared suite shows that on real cards."""

import weakref

import pytest
import torch
import torch.distributed as dist

from rtp_llm_mori.comm.communicator import Communicator


class Graph:
    pass


class Backend:
    def __init__(self, aborts):
        self.abort = lambda: aborts.append(True)


@pytest.mark.parametrize(("captured", "graph_lives"), [(True, True), (True, False), (False, True)])
def test_closing_neither_aborts_nor_frees_a_communicator_that_a_graph_may_hold(monkeypatch, captured, graph_lives):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    communicator, aborts, graphs = Communicator(dist.HashStore(), 0, 1, torch.device("cpu"), 10), [], [Graph()]
    communicator._backend, communicator._captured = Backend(aborts), captured
    backend = weakref.ref(communicator._backend)
    if not graph_lives:
        graphs.clear()
    communicator.close()
    communicator.close()
    held = captured and graph_lives
    assert (aborts, backend() is not None) == ([True] * (not held), held)
