"""Serve a Transformers model over OpenAI's API, with its experts spread over the ranks.

SIGTERM lets open requests finish. Ctrl-C ends them at once.
"""

import logging
import os
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from rtp_llm_mori.cli.flags import add_flags, given_fields, spellings
from rtp_llm_mori.cli.generate import add_model_flags, load_model
from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks
from rtp_llm_mori.config import MoeConfig

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)
KEY_VARIABLE = "RTP_LLM_MORI_API_KEY"
_LIMITS = {
    "max_requests": (1024, "prompts running or waiting, on all ranks together (default: 1024)"),
    "max_model_len": (None, "tokens in a prompt and its answer (default: what the model and the KV cache hold)"),
    "max_body_bytes": (2**21, "of a request (default: 2 MiB)"),
    "max_batch_size": (64, "requests in a rank's forward pass (default: 64)"),
    "max_batch_tokens": (None, "tokens in a rank's forward pass (default: 2048 on a GPU, 512 on the CPU)"),
    "kv_cache_tokens": (None, "for each rank (default: 80%% of a GPU's free memory, 16384 on the CPU)"),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add = parser.add_argument
    add(*spellings("served_model_name"), nargs="+", metavar="NAME", help="what clients ask for (default: --model)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add(*spellings("api_key"), metavar="KEY", help=f"the bearer token that clients must send (env: {KEY_VARIABLE})")
    for name, (default, about) in _LIMITS.items():
        add(*spellings(name), type=int, default=default, metavar="N", help=about)
    add(*spellings("enable_cuda_graph"), action="store_true", help="replay forward passes as graphs; one rank only")
    add_rank_flags(parser)
    add_flags(parser)


def run(args: Namespace) -> int:
    for name in _LIMITS:
        if (value := getattr(args, name)) is not None and value < 1:
            raise ValueError(f"--{name} is {value}; it must be at least 1")
    if not 0 <= args.port < 2**16:
        raise ValueError(f"--port is {args.port}; it must be from 0 to 65535")
    if args.api_key is None:
        args.api_key = os.environ.get(KEY_VARIABLE)
    if args.api_key is not None and not re.fullmatch("[!-~]+", args.api_key):
        raise ValueError(f"the API key (--api_key or {KEY_VARIABLE}) must be ASCII, with no spaces, and not empty")
    if not all(name.strip() and name.isprintable() for name in args.served_model_name or ()):
        raise ValueError(f"--served_model_name is {args.served_model_name}; a name must be printable and not empty")
    if os.environ.get("RANK", "0") == "0":
        _log.info(f"starting; loading {args.model}")
    return on_ranks(_serve_on_rank, args)


def _serve_on_rank(args: Namespace, device: "torch.device") -> int:
    from rtp_llm_mori import Coordinator
    from rtp_llm_mori.serve.server import bind, prepare, serve

    coordinator = Coordinator(None, MoeConfig.from_env(**given_fields(args)).timeout_s)
    with coordinator.all_or_none("taking the port"):  # first, since loading may take minutes
        listener = bind(args.host, args.port) if coordinator.rank == 0 else None
    coordinator.leave("it has taken the port")
    model, served = load_model(args, device, partial(prepare, args=args, device=device))
    with model.moe_factory:
        serve(model, served, listener, args)
    return 0
