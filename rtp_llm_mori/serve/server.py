"""One rank of the server. Rank 0 also runs the HTTP front."""

import ctypes
import ipaddress
import logging
import signal
import socket
import threading
from argparse import Namespace
from typing import Any

from rtp_llm_mori.hosts.transformers.text import load_tokenizer
from rtp_llm_mori.serve.app import make_app
from rtp_llm_mori.serve.batcher import Batcher, Capacity
from rtp_llm_mori.serve.desk import Desk
from rtp_llm_mori.serve.engine import run_engine
from rtp_llm_mori.serve.listener import serving
from rtp_llm_mori.serve.prompts import ServedModel

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def serve(model: Any, listener: socket.socket | None, args: Namespace) -> None:
    """Returns once SIGTERM has drained the server."""
    factory, tokenizer = model.moe_factory, load_tokenizer(model)
    capacity = Capacity(args.max_batch_size, args.max_batch_tokens, args.kv_cache_tokens, args.enable_cuda_graph)
    batcher = Batcher(model, capacity)
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # 5.17 warns whenever a client gives up
    if model.device.type == "cpu":
        _keep_freed_memory()
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    if listener is None:
        run_engine(batcher, None, terminated)
        return

    vocab_size = model.config.get_text_config().vocab_size
    served = ServedModel(args.model, tokenizer, model.generation_config, vocab_size, batcher.context)
    desk = Desk(factory.peers.size, factory.config.expert_num, args.max_requests)
    if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        _log.warning(f"anyone who can reach {args.host} can use this server; set --api_key")
    with serving(make_app(served, desk, args.api_key, args.max_body_bytes), listener) as url:
        _log.info(f"serving {served.name}, with a context of {served.context} tokens, at {url}")
        run_engine(batcher, desk, terminated)


def _keep_freed_memory() -> None:
    """glibc would hand each layer's activations back to the kernel, and fault them in again for the next."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
