"""One step for each of vLLM's forward passes, with the counts that it has already exchanged."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from vllm.distributed import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context

from rtp_llm_mori.hosts.common.experts import Batch, Factories
from rtp_llm_mori.hosts.common.hooks import Function, wrap
from rtp_llm_mori.hosts.common.ranks import Ranks


class Stepper:
    def __init__(self) -> None:
        # Every pass runs in a forward context, but for the replay of a graph that holds all of it.
        wrap("vllm.forward_context", "set_forward_context", self._forward_context)
        wrap("vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager", "run_fullgraph", self._replay)
        self._factories = Factories()
        self._runner: Any = None
        self._is_serving = False  # until then, passes compile, profile and capture
        self._real_tokens = 0  # of this data-parallel group's batch

    def serve(self, worker: Any, factories: Factories) -> None:
        self._factories, self._runner, self._is_serving = factories, worker.model_runner, False
        wrap(worker, "compile_or_warm_up_model", self._warm_up)
        wrap(worker, "execute_model", self._execute)
        wrap(worker, "execute_dummy_batch", self._idle)

    def _warm_up(self, stock: Function) -> Any:
        times = stock()
        self._is_serving = True
        return times

    def _execute(self, stock: Function, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._real_tokens = scheduler_output.total_num_scheduled_tokens
        return stock(scheduler_output, *args, **kwargs)

    def _idle(self, stock: Function) -> None:
        self._real_tokens = 0
        stock()

    @contextmanager
    def _forward_context(
        self, stock: Function, attn_metadata: Any, vllm_config: Any, num_tokens: Any = None, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        with stock(attn_metadata, vllm_config, num_tokens, *args, **kwargs):
            if across_groups := get_forward_context().dp_metadata:
                step = self._step(across_groups.num_tokens_across_dp_cpu.tolist())
            elif num_tokens is not None and get_dp_group().world_size == 1:
                step = self._step([num_tokens])
            else:  # an image encoder, a dense draft or a transfer of the KV cache, which other groups may not run
                step = nullcontext()
            with step:
                yield

    def _replay(self, stock: Function, graphs: Any, desc: Any) -> Any:
        if graphs is not getattr(self._runner, "cudagraph_manager", None):
            return stock(graphs, desc)  # a draft's; the main model's next step finds its stalls and errors
        with self._step([desc.num_tokens] * get_dp_group().world_size):  # all groups pad to one graph
            return stock(graphs, desc)

    def _step(self, held: list[int]) -> AbstractContextManager[None]:
        """`held` has the tokens of each data-parallel group, padding included."""

        def batch_of(ranks: Ranks) -> Batch:
            copies = get_tp_group().world_size if ranks.group else 1
            batch = Batch([count for count in held for _ in range(copies)], self._real_tokens)
            return batch.sliced(copies // ranks.copies, ranks.rank)  # as a model with sequence parallelism does

        return self._factories.step(batch_of, warmup=not self._is_serving)
