"""Runs orders through the engine, with no HTTP front, and through stock Transformers."""

import random
import threading

import torch

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.serve.batcher import Batcher, Capacity
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.messages import Order
from rtp_llm_mori.serve.request_table import Desk
from rtp_llm_mori.serve.sampling import choose_tokens
from tests.transformers_host.checkpoints import EOS


def mixed_orders(count, longest_prompt=90, longest_answer=12):
    draw = random.Random(0)
    settings = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}, {"temperature": 1.5, "top_k": 5}]
    return [
        Order(
            f"order {number}",
            draw.choices(range(EOS), k=draw.randint(1, longest_prompt)),
            draw.randint(1, longest_answer),
            seed=number,
            **settings[number % len(settings)],
        )
        for number in range(count)
    ]


@torch.no_grad()
def alone(model, order):
    """With no cache and no batch."""
    tokens = []
    while len(tokens) < order.max_tokens and (order.ignore_eos or EOS not in tokens):
        sequence = order.prompt + tokens
        logits = model(torch.tensor([sequence], device=model.device), use_cache=False).logits[0, -1:].float()
        tokens += choose_tokens(logits, [order], [len(sequence)]).tolist()
    return tokens


def load(folder, device="cpu", **limits):
    """The model is loaded once for each batcher, whose hooks and attention it keeps."""
    capacity = Capacity(**{"max_batch_tokens": 64, "kv_cache_tokens": 4096} | limits)
    return Batcher(from_pretrained(folder, device=device, max_tokens_per_rank=48, timeout_s=120), capacity)


def serve_orders(batcher, orders):
    """On rank 0, each order's tokens and the desk. Each token lets one more order in, so that they are staggered."""
    factory, terminated = batcher.factory, threading.Event()
    desk = (
        Desk(factory.coordinator.size, factory.config.expert_num, len(orders))
        if factory.coordinator.rank == 0
        else None
    )
    waiting, events = list(orders), {order.id: [] for order in orders}

    def admit():
        if waiting:
            desk.submit(waiting.pop(0), deliver)
        else:
            terminated.set()

    def deliver(event):
        events[event.id].append(event)
        admit()

    with factory:
        if desk:
            admit()
        run_engine(batcher, desk, terminated)
    return [[event.error or event.token for event in each] for each in events.values()], desk
