"""What every rank of a worker does: one case after another, until one goes wrong."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

import torch

from rtp_llm_mori.factory import FusedMoeFactory
from rtp_llm_mori.measure.memory import is_out_of_memory, require_room
from rtp_llm_mori.measure.reference import RandomLayer
from rtp_llm_mori.measure.timer import Timer
from rtp_llm_mori.measure.verify import first_failure
from rtp_llm_mori.measure.workload import Workload
from rtp_llm_mori.spec.layer_spec import probe
from rtp_llm_mori.tools.bench.phases import measure
from rtp_llm_mori.tools.bench.table import LIMIT, OK, UNEXPECTED, BenchCase, Measurement, Row
from rtp_llm_mori.utils.errors import describe
from rtp_llm_mori.utils.versions import commit, kernel_libraries

_SEED = 0  # the tuner uses others


class Started(NamedTuple):
    """The case that a crash or a stall from now on is charged to."""

    row: Row


Send = Callable[[Started | Row], None]


def run_cases(cases: Sequence[BenchCase], device: torch.device, send: Send) -> bool:
    """False after an exception, which may have left the device or the ranks unusable."""
    origin = {"card": probe(device).name, "commit": commit(), **kernel_libraries()}
    for (_, number), alike in groupby(cases, key=lambda case: (case.problem, case.load and case.load.layer)):
        with ExitStack() as stack:
            factory: FusedMoeFactory | str | None = None  # or why there can be none
            for case in alike:
                send(Started(Row(case, origin=origin)))
                try:
                    layer = case.problem.layer(device)
                    ready = _lacks_room(case, layer) or (factory := factory or _build(layer, number, stack))
                    outcome = (LIMIT, ready, None) if isinstance(ready, str) else _run(case, ready, layer)
                except Exception as error:
                    # The stack would wait for ranks that may never come.
                    stack.pop_all()
                    if isinstance(factory, FusedMoeFactory):
                        factory.coordinator.leave(describe(error))
                    known = is_out_of_memory(describe(error))  # here, or on the rank that this one lost
                    send(Row(case, LIMIT if known else UNEXPECTED, describe(error), None, origin))
                    return False
                send(Row(case, *outcome, origin))
    return True


def _lacks_room(case: BenchCase, layer: RandomLayer) -> str | None:
    try:
        require_room(layer, case.ep_size, case.tokens)
    except ValueError as error:
        return str(error)
    return None


def _build(layer: RandomLayer, number: int | None, stack: ExitStack) -> FusedMoeFactory | str:
    """A ValueError is the package saying that it does not run this case."""
    try:
        with ExitStack() as on_failure:
            factory = on_failure.enter_context(FusedMoeFactory(layer.config))
            factory.create(layer.weights(factory.local_experts), number)
            stack.enter_context(on_failure.pop_all())
    except ValueError as error:
        return str(error)
    return factory


def _run(case: BenchCase, factory: FusedMoeFactory, layer: RandomLayer) -> tuple[str, str, Measurement | None]:
    executor, graph = factory.layers[0].executor, case.timing == "graph"
    if graph and not (layer.device.type == "cuda" and executor.capturable):
        return LIMIT, f"{type(executor).__name__} on {layer.device.type} cannot be captured; use --timing eager", None
    workload = Workload(factory, layer, case.tokens, case.load or case.skew, _SEED)
    if wrong := first_failure(factory.coordinator.exchange("the result", workload.layer_error())):
        return UNEXPECTED, f"wrong result: {wrong}", None
    return OK, "", measure(workload, Timer(layer.device, factory.coordinator, graph=graph))
