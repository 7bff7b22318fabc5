"""One rank of the server. Rank 0 also runs the HTTP frontend."""

import ctypes
import ipaddress
import logging
import signal
import socket
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

from rtp_llm_mori.hosts.transformers.tokenizer import end_tokens, load_tokenizer
from rtp_llm_mori.serve.app import make_app
from rtp_llm_mori.serve.batcher import Batcher
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.limits import BatchLimits
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.serve.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_FLUSH_S = 3  # for clients to read their last bytes; less than the launcher waits after a failure


def prepare(model: Any, args: Namespace, device: torch.device) -> ServedModel:
    """Checks all that needs no weights. The context is known only once the KV cache is."""
    limits = _limits(args)
    limits.check(model, device, args.ep_size)
    tokenizer, vocab_size = load_tokenizer(model), model.config.get_text_config().vocab_size
    if not tokenizer.is_fast:
        raise ValueError(f"{args.model} has no tokenizer that can stream; put a tokenizer.json beside the weights")
    names, ends = args.served_model_name or [args.model], end_tokens(model, tokenizer)
    return ServedModel(names, Vocabulary(tokenizer), model.generation_config, ends, vocab_size)


def serve(model: Any, served: ServedModel, listener: socket.socket | None, args: Namespace) -> None:
    """Returns once SIGTERM has drained the server."""
    factory, batcher = model.moe_factory, Batcher(model, _limits(args))
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # 5.17 warns whenever a client gives up
    if model.device.type == "cpu":
        _keep_freed_memory()
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    if listener is None:
        run_engine(batcher, None, terminated)
        return

    served = replace(served, max_model_len=batcher.max_model_len)
    table = RequestTable(factory.coordinator.size, args.max_requests)
    if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        _log.warning(f"anyone who can reach {args.host} can use this server; set --api_key")
    with serving(make_app(served, table, batcher.load, args.api_key, args.max_body_bytes), listener) as url:
        _log.info(f"serving {served.name}, with a context of {served.max_model_len} tokens, at {url}")
        try:
            run_engine(batcher, table, terminated)
        finally:
            _log.info("stopped")


def _limits(args: Namespace) -> BatchLimits:
    return BatchLimits(**{field.name: getattr(args, field.name) for field in fields(BatchLimits)})


def _keep_freed_memory() -> None:
    """glibc would hand each layer's activations back to the kernel, and fault them in again for the next."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused until the model is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port} ({error.strerror}); pass another --host or --port") from None
    return listener


@contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[str]:
    """Gives the server's URL. The main thread keeps the signals and the model."""
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_FLUSH_S)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="rtp_llm_mori http", daemon=True)
    host, port = listener.getsockname()[:2]
    listener.listen()
    thread.start()
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join(_FLUSH_S + 1)
