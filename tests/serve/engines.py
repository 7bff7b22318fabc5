"""Runs requests through the engine, with no HTTP frontend, and through stock Transformers."""

import random
import threading

import pytest
import torch

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.serve.batcher import Batcher
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.limits import BatchLimits
from rtp_llm_mori.serve.messages import Request
from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.serve.sampling import sample_tokens
from tests.transformers_host.checkpoints import EOS

LONGROPE = {
    "max_position_embeddings": 512,
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "short_factor": [1.0] * 8,
        "long_factor": [8.0] * 8,
    },
}


def mixed_requests(count, longest_prompt=90, longest_answer=12):
    draw = random.Random(0)
    settings = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}, {"temperature": 1.5, "top_k": 5}]
    return [
        Request(
            f"request {number}",
            draw.choices(range(EOS), k=draw.randint(1, longest_prompt)),
            draw.randint(1, longest_answer),
            seed=number,
            stop_token_ids=[EOS],
            **settings[number % len(settings)],
        )
        for number in range(count)
    ]


@torch.no_grad()
def alone(model, request):
    """With no cache and no batch."""
    tokens = []
    while len(tokens) < request.max_tokens and not set(tokens) & set(request.stop_token_ids):
        sequence = request.prompt + tokens
        logits = model(torch.tensor([sequence], device=model.device), use_cache=False).logits[0, -1:].float()
        tokens += sample_tokens(logits, [request], [len(sequence)]).tolist()
    return tokens


def load(folder, device="cpu", dtype="auto", **changes):
    """The model is loaded once for each batcher, whose hooks and attention it keeps."""
    limits = BatchLimits(**{"max_batch_tokens": 64, "kv_cache_tokens": 4096} | changes)
    return Batcher(from_pretrained(folder, device=device, dtype=dtype, max_tokens_per_rank=48, timeout_s=120), limits)


def outputs_of(batcher):
    """Steps until no request is left."""
    outputs = {}
    for _ in range(2000):
        if not (new := batcher.step()) and not batcher._requests:
            return outputs
        for output in new:
            outputs.setdefault(output.id, []).append(output)
    pytest.fail("the scheduler is stuck")


def finish(batcher, *requests):
    for request in requests:
        batcher.add(request)
    return {name: [it.error or it.token for it in outputs] for name, outputs in outputs_of(batcher).items()}


def serve_requests(batcher, requests):
    """On rank 0, each request's tokens and the table. Each token admits one more request, to stagger them."""
    factory, terminated = batcher.factory, threading.Event()
    table = RequestTable(factory.coordinator.size, len(requests)) if factory.coordinator.rank == 0 else None
    waiting, outputs = list(requests), {request.id: [] for request in requests}

    def admit():
        if waiting:
            table.submit([waiting.pop(0)], on_output)
        else:
            terminated.set()

    def on_output(output):
        outputs[output.id].append(output)
        admit()

    with factory:
        if table:
            admit()
        run_engine(batcher, table, terminated)
    return [[output.error or output.token for output in each] for each in outputs.values()], table
