"""One rank's requests, in Transformers' continuous batching."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList

from rtp_llm_mori import FusedMoeFactory, with_heartbeat
from rtp_llm_mori.hosts.transformers.generate import BAD_LOGITS, end_tokens
from rtp_llm_mori.layer.expert_load import ExpertLoad
from rtp_llm_mori.serve.messages import Request, StepOutput
from rtp_llm_mori.serve.sampling import NO_TOKEN, sample_tokens
from rtp_llm_mori.utils.errors import PeerError, describe
from rtp_llm_mori.utils.intmath import cdiv

# Tokens in a page of the cache. Requests share a prefix by whole pages, but flash attention needs 256.
_PAGE = {"cpu": 16, "cuda": 256}
_PAGE_FIELD = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"  # as in 5.17
_CPU_CACHE_TOKENS = 16384  # Transformers would give most of the machine's memory to every rank
_GPU_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class BatchLimits:
    """Of one rank. None takes the default for the device."""

    max_batch_size: int = 64
    max_batch_tokens: int | None = None
    kv_cache_tokens: int | None = None
    enable_cuda_graph: bool = False


class Batcher:
    """Drives a manager's scheduler, cache and model runner from the caller's thread. Every rank builds one.

    The manager's own thread is never started: it skips the model when it has no requests, and would leave
    the other ranks without this one's experts.
    """

    @torch.no_grad()
    def __init__(self, model: Any, limits: BatchLimits) -> None:
        self.factory: FusedMoeFactory = model.moe_factory
        self._model = model
        self._requests: dict[str, Request] = {}
        config = _batching_config(model, limits)
        sizes = self.factory.config
        self.expert_load = ExpertLoad(
            self.factory.layers, sizes.expert_num, sizes.moe_k, config.max_batch_tokens, model.device
        )
        self._logits = _LogitsTap(config.max_requests_per_batch, model)
        with with_heartbeat(self.factory.coordinator, "compiling kernels"):
            self.factory.warmup()
        try:
            self._start(config)
        except PeerError:
            raise
        except Exception as error:
            # The CPU's allocator raises a plain RuntimeError.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise ValueError(
                    f"the KV cache and a batch do not fit ({error}); lower --kv_cache_tokens or --max_batch_tokens"
                ) from error
            raise ValueError(
                f"Transformers' continuous batching cannot run this {type(model).__name__} ({describe(error)}); "
                "try a newer Transformers, or `rtp-llm-mori generate`"
            ) from error
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        mine = _longest_request(self._processor.cache, _PAGE[model.device.type])
        if (room := min(self.factory.coordinator.exchange("the KV cache's size", mine))) < 2:
            raise ValueError("the KV cache is too small to hold a request; raise --kv_cache_tokens")
        self.max_model_len: int = min(room, positions or room)

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        ends = None if request.ignore_eos else self._model.generation_config.eos_token_id
        self._manager.add_request(request.prompt, request.id, request.max_tokens, streaming=True, eos_token_id=ends)

    def cancel(self, request_id: str) -> None:
        if self._requests.pop(request_id, None):
            self._manager.cancel_request(request_id)
            # After an eviction the scheduler admits nobody until a request finishes, and this one never will.
            self._processor.scheduler.block_new_requests = False

    @torch.no_grad()
    def step(self) -> list[StepOutput]:
        """One forward pass. Every rank calls this together, with or without requests of its own."""
        processor, io = self._processor, self._processor.inputs_and_outputs
        has_batch = processor.prepare_next_batch()
        # Opened out here, because a replayed graph runs no Python.
        with self.factory.step(io.num_q_tokens if has_batch else 0):
            if has_batch:
                self.expert_load.expect(io.total_seqlen_q)
                runner = processor.model_runner
                runner.compute_batch(self._model, io.get_model_kwargs(use_padding=runner.pad_inputs))
            else:
                self.factory.idle()
        if has_batch:
            states = [each.state for each in io.requests_in_batch if each.has_new_token]
            requests = [self._requests[state.request_id] for state in states]
            positions = [state.current_len() for state in states]
            io.output_ids[0, : len(states)] = sample_tokens(self._logits.latest[: len(states)], requests, positions)
            processor.update_batch()
        outputs = self._manager.output_router.output_queue
        return [self._step_output(outputs.get()) for _ in range(outputs.qsize())]

    def _start(self, config: ContinuousBatchingConfig) -> None:
        if self._model.device.type == "cpu" or self._model.dtype == torch.float32:
            self._model._supports_flash_attn = False  # or the manager would go looking for it on the Hub
        self._manager = self._model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
        self._manager.logit_processor = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([self._logits]))
        self._manager.warmup()
        self._processor = self._manager.batch_processor
        if stream := self._processor.inputs_and_outputs.compute_stream:
            # Inputs, idle rounds and sampling share the model's stream, so that none can overtake it.
            torch.cuda.synchronize()
            torch.cuda.set_stream(stream)
        # Some models fail only once they write or read the cache.
        self.add(Request("warmup", [0], max_tokens=2, ignore_eos=True))
        self.step()
        self.step()
        self.expert_load.take()

    def _step_output(self, output: Any) -> StepOutput:
        request = self._requests[output.request_id]
        if output.error or output.generated_tokens[-1] == NO_TOKEN:
            self.cancel(request.id)
            return StepOutput(request.id, error=output.error or BAD_LOGITS)
        token = output.generated_tokens[-1]
        if not output.is_finished():
            return StepOutput(request.id, token)
        del self._requests[request.id]
        is_end = not request.ignore_eos and token in end_tokens(self._model)
        return StepOutput(request.id, token, "stop" if is_end else "length")


class _LogitsTap:
    """Takes the logits out of the runner, whose sampling has one seed and one mode for all requests."""

    supports_continuous_batching = True

    def __init__(self, max_rows: int, model: Any) -> None:
        vocabulary = model.config.get_text_config().vocab_size
        self.latest = torch.empty(max_rows, vocabulary, dtype=torch.float32, device=model.device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.latest[: len(scores)] = scores
        return scores


def _batching_config(model: Any, limits: BatchLimits) -> Any:
    factory, on_cpu = model.moe_factory, model.device.type == "cpu"
    capturable = all(layer.executor.capturable for layer in factory.layers)
    if limits.enable_cuda_graph and (factory.coordinator.size > 1 or on_cpu or not capturable):
        # Each rank would capture and replay by its own batch, and a collective must be captured by all or none.
        raise ValueError("--enable_cuda_graph needs one rank, a GPU and an executor other than torch; drop the flag")
    batch_tokens = limits.max_batch_tokens or (512 if on_cpu else 2048)
    cache_tokens = limits.kv_cache_tokens or (_CPU_CACHE_TOKENS if on_cpu else None)
    page = _PAGE[model.device.type]
    pages: dict[str, Any] = {_PAGE_FIELD: page, "num_blocks": cache_tokens and cdiv(cache_tokens, page) + 1}
    return ContinuousBatchingConfig(
        **pages,
        max_memory_percent=_GPU_MEMORY_SHARE,
        max_batch_tokens=batch_tokens,
        max_requests_per_batch=min(limits.max_batch_size, batch_tokens),
        use_cuda_graph=limits.enable_cuda_graph,
        use_async_batching=False,
        disable_nccl_graph_mixing=False,
    )


def _longest_request(cache: Any, page: int) -> int:
    """Less one page, which the scheduler may allocate ahead."""
    if hasattr(cache, "max_single_request_tokens"):
        return cache.max_single_request_tokens - page
    return cache.num_blocks // cache.num_groups * page - page  # Transformers 5.17
