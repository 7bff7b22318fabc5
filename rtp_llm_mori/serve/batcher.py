"""One rank's requests, in Transformers' continuous batching."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList

from rtp_llm_mori import FusedMoeFactory
from rtp_llm_mori.hosts.transformers.generate import BAD_LOGITS
from rtp_llm_mori.serve.isolation import PrefixCacheGuard, fix_position_scaling, isolate_attention
from rtp_llm_mori.serve.limits import BatchLimits, cannot_batch, room_in
from rtp_llm_mori.serve.load_stats import LoadStats
from rtp_llm_mori.serve.messages import Logprobs, Request, StepOutput
from rtp_llm_mori.serve.sampling import NO_TOKEN, sample_tokens, token_logprobs
from rtp_llm_mori.utils.errors import PeerError, describe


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
        self._prompt_logprobs: dict[str, list[Logprobs]] = {}  # so far, until the request's first token
        config = limits.batching_config(model)
        isolate_attention()
        fix_position_scaling(model, limits.max_model_len)
        self._prefix_cache = PrefixCacheGuard(model, self._requests, config.max_batch_tokens)
        self._logits = _LogitsTap(config.max_requests_per_batch, model)
        try:
            with _warming_up(model):
                self._start(config)
        except PeerError:
            raise
        except Exception as error:
            # The CPU's allocator raises a plain RuntimeError.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise ValueError(
                    f"the KV cache and a batch do not fit ({error}); lower --kv_cache_tokens or --max_batch_tokens"
                ) from error
            raise cannot_batch(model, describe(error)) from error
        room = min(
            self.factory.coordinator.exchange("the KV cache's size", room_in(self._processor.cache, model.device))
        )
        self.max_model_len = limits.context(model, room)
        self.load = LoadStats(self.factory)

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        if request.prompt_logprobs:
            self._prompt_logprobs[request.id] = []
        stops = list(request.stop_token_ids)
        self._manager.add_request(request.prompt, request.id, request.max_tokens, streaming=True, eos_token_id=stops)

    def cancel(self, request_id: str) -> None:
        if self._requests.pop(request_id, None):
            self._prompt_logprobs.pop(request_id, None)
            self._manager.cancel_request(request_id)
            # After an eviction the scheduler admits nobody until a request finishes, and this one never will.
            self._processor.scheduler.block_new_requests = False

    @torch.no_grad()
    def step(self, warmup: bool = False) -> list[StepOutput]:
        """One forward pass. Every rank calls this together, with or without requests of its own."""
        processor, io = self._processor, self._processor.inputs_and_outputs
        has_batch = processor.prepare_next_batch()
        tokens, real_tokens = (io.num_q_tokens, io.total_seqlen_q) if has_batch else (0, 0)
        # Opened out here, because a replayed graph runs no Python.
        with self.factory.step(tokens, real_tokens=real_tokens, warmup=warmup):
            if has_batch:
                logits = self._forward(io)
            else:
                self.factory.idle()
        logprobs: dict[str, Logprobs] = {}
        if has_batch:
            logprobs = self._sample(io, logits)
            self._prefix_cache.withhold(io.requests_in_batch)
            processor.update_batch()
        outputs = self._manager.output_router.output_queue
        return [self._step_output(outputs.get(), logprobs) for _ in range(outputs.qsize())]

    def _forward(self, io: Any) -> Tensor:
        """The logits of the requests that get a token, in order, and perhaps further rows."""
        runner = self._processor.model_runner
        inputs = io.get_model_kwargs(use_padding=runner.pad_inputs)
        if not any(each.state.request_id in self._prompt_logprobs for each in io.requests_in_batch):
            runner.compute_batch(self._model, inputs)
            return self._logits.latest
        logits = self._model(**inputs).logits[0]  # the runner would keep only each request's last row
        rows = logits[: io.total_seqlen_q].split([each.query_length for each in io.requests_in_batch])
        for each, its_rows in zip(io.requests_in_batch, rows, strict=True):
            if (so_far := self._prompt_logprobs.get(each.state.request_id)) is not None:
                request, end = self._requests[each.state.request_id], each.state.current_len()
                start = end - each.query_length  # 0 again after an eviction
                following = request.prompt[start + 1 : end + 1]
                so_far[start:] = token_logprobs(its_rows[: len(following)], following, request.logprobs or 0)
        return logits[inputs["logits_indices"]].float()

    def _sample(self, io: Any, logits: Tensor) -> dict[str, Logprobs]:
        """Gives the scheduler the new tokens, and returns the log probabilities that were asked for."""
        states = [each.state for each in io.requests_in_batch if each.has_new_token]
        requests = [self._requests[state.request_id] for state in states]
        tokens = sample_tokens(logits[: len(states)], requests, [state.current_len() for state in states])
        io.output_ids[0, : len(states)] = tokens
        return {
            request.id: token_logprobs(logits[row, None], [token], request.logprobs)[0]
            for row, (request, token) in enumerate(zip(requests, tokens.tolist(), strict=True))
            if request.logprobs is not None and token != NO_TOKEN
        }

    def _start(self, config: Any) -> None:
        if self._model.device.type == "cpu" or self._model.dtype == torch.float32:
            self._model._supports_flash_attn = False  # or the manager would go looking for it on the Hub
        self._manager = self._model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
        self._manager.logit_processor = ContinuousBatchingLogitsProcessorList(LogitsProcessorList([self._logits]))
        self._manager.warmup()
        self._processor = self._manager.batch_processor
        self._prefix_cache.watch(self._processor.cache)
        if stream := self._processor.inputs_and_outputs.compute_stream:
            # Inputs, idle rounds and sampling share the model's stream, so that none can overtake it.
            torch.cuda.synchronize()
            torch.cuda.set_stream(stream)
        # Some models fail only once they write or read the cache.
        self.add(Request("warmup", [0], max_tokens=2))
        self.step(warmup=True)
        self.step(warmup=True)

    def _step_output(self, output: Any, logprobs: dict[str, Logprobs]) -> StepOutput:
        request = self._requests[output.request_id]
        prompt_logprobs: Sequence[Logprobs] = self._prompt_logprobs.pop(request.id, ())
        if (
            output.error
            or output.generated_tokens[-1] == NO_TOKEN
            or any(math.isnan(it[0][1]) for it in prompt_logprobs)
        ):
            self.cancel(request.id)
            return StepOutput(request.id, error=output.error or BAD_LOGITS)
        token, finish_reason = output.generated_tokens[-1], None
        if output.is_finished():
            del self._requests[request.id]
            finish_reason = "stop" if token in request.stop_token_ids else "length"
        return StepOutput(request.id, token, finish_reason, None, logprobs.get(request.id, ()), prompt_logprobs)


@contextmanager
def _warming_up(model: Any) -> Iterator[None]:
    """Transformers probes the model with made-up batches, which must not count as the experts' load."""
    forward, factory = model.forward, model.moe_factory

    @wraps(forward)
    def forward_uncounted(input_ids: Tensor, **inputs: Any) -> Any:
        if factory.in_step:
            return forward(input_ids, **inputs)
        with factory.step(input_ids.numel(), warmup=True):
            return forward(input_ids, **inputs)

    model.forward = forward_uncounted
    try:
        yield
    finally:
        model.forward = forward


class _LogitsTap:
    """Takes the logits out of the runner, whose sampling has one seed and one mode for all requests."""

    supports_continuous_batching = True

    def __init__(self, max_rows: int, model: Any) -> None:
        vocabulary = model.config.get_text_config().vocab_size
        self.latest = torch.empty(max_rows, vocabulary, dtype=torch.float32, device=model.device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.latest[: len(scores)] = scores
        return scores
