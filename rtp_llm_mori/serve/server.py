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
from typing import Any

import uvicorn
from fastapi import FastAPI

from rtp_llm_mori.hosts.transformers.tokenizer import load_tokenizer
from rtp_llm_mori.serve.app import make_app
from rtp_llm_mori.serve.batcher import Batcher, BatchLimits
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.preprocess import ServedModel
from rtp_llm_mori.serve.request_table import RequestTable

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_FLUSH_S = 3  # for clients to read their last bytes; less than the launcher waits after a failure


def serve(model: Any, listener: socket.socket | None, args: Namespace) -> None:
    """Returns once SIGTERM has drained the server."""
    factory, tokenizer = model.moe_factory, load_tokenizer(model)
    limits = BatchLimits(args.max_batch_size, args.max_batch_tokens, args.kv_cache_tokens, args.enable_cuda_graph)
    batcher = Batcher(model, limits)
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # 5.17 warns whenever a client gives up
    if model.device.type == "cpu":
        _keep_freed_memory()
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    if listener is None:
        run_engine(batcher, None, terminated)
        return

    vocab_size = model.config.get_text_config().vocab_size
    served = ServedModel(args.model, tokenizer, model.generation_config, vocab_size, batcher.max_model_len)
    table = RequestTable(factory.coordinator.size, factory.config.expert_num, args.max_requests)
    if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        _log.warning(f"anyone who can reach {args.host} can use this server; set --api_key")
    with serving(make_app(served, table, args.api_key, args.max_body_bytes), listener) as url:
        _log.info(f"serving {served.name}, with a context of {served.max_model_len} tokens, at {url}")
        run_engine(batcher, table, terminated)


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
