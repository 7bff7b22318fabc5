"""Compiling an executor's candidates in parallel, by running each once in a worker process.

Compilers cache on disk, so the tuner then only loads them. One that crashes takes a worker with it, not the tuner.
"""

import logging
import multiprocessing
import os
import time
from collections.abc import MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from rtp_llm_mori.executors.base import Executor
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.measure.routing import routed_batch
from rtp_llm_mori.spec.error_flags import ErrorFlags
from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.spec.rows import Rows
from rtp_llm_mori.utils.errors import describe
from rtp_llm_mori.utils.processes import supervised

_log = logging.getLogger(__name__)
Candidate = tuple[str, dict[str, Any]]  # a knob and one setting of it

_WAITING, _STARTED, _FINISHED = range(3)
_MAX_WORKERS = 16
_WORKER_BYTES = 2 << 30  # of device memory, weights aside


def affordable_workers(executor: Executor) -> int:
    """For one rank. Each worker holds the weights, and for a moment their repacked copy."""
    device = executor.case.hardware.device
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    each = _WORKER_BYTES + 3 * sum(part.nbytes for part in executor.buffers())
    cores = len(os.sched_getaffinity(0)) // max(executor.case.ranks_per_node)
    return min(cores, torch.cuda.mem_get_info(device)[0] // each, _MAX_WORKERS)


def precompile(executor: Executor, candidates: Sequence[Candidate], workers: int, seconds: float) -> list[Candidate]:
    """Returns the candidates that ended a worker, or were still running when the time was up."""
    if not workers:
        return []
    deadline = time.monotonic() + seconds
    states: Any = multiprocessing.get_context("spawn").RawArray("b", len(candidates))
    waiting, before = list(range(len(candidates))), None
    while waiting and waiting != before and time.monotonic() < deadline:
        shares = [waiting[first::workers] for first in range(min(workers, len(waiting)))]
        work = partial(_work, type(executor), executor.case, candidates, shares, states)
        with supervised(work, len(shares)) as pool:
            for process in pool.processes:
                process.join(max(deadline - time.monotonic(), 0))
        waiting, before = [index for index in waiting if states[index] == _WAITING], waiting
    if executor.case.placement.rank == 0:
        taken = time.monotonic() - deadline + seconds
        _log.info(f"  compiled {list(states).count(_FINISHED)} of this rank's {len(candidates)} in {taken:.0f} s")
    return [candidate for candidate, state in zip(candidates, states, strict=True) if state == _STARTED]


def _work(
    kind: type[Executor],
    case: LayerSpec,
    candidates: Sequence[Candidate],
    shares: list[list[int]],
    states: MutableSequence[int],
    worker: int,
) -> None:
    torch.set_num_threads(1)
    config, device = case.config, case.hardware.device
    backend = torch.get_device_module(device)
    try:
        backend.set_device(device)
        layer = RandomLayer(config, case.format, device, case.has_bias)
        executor = kind(case, layer.weights(case.placement.local), ErrorFlags(device, config.expert_num))
        x, weights, ids = routed_batch(layer, 1, 1, routing=0)
        rows = Rows(x, weights, ids.fill_(case.placement.local.start))
        for index in shares[worker]:
            states[index] = _STARTED
            with suppress(Exception):  # it fails again in the tuner, which reports it
                executor.pin(config.moe_k, dict([candidates[index]]))
                executor.run(rows, torch.empty_like(x), config.moe_k)
            backend.synchronize()
            states[index] = _FINISHED
    except Exception as error:
        _log.warning(f"  a compiling worker gave up: {describe(error)}")
