"""Answer prompts with a Transformers model whose experts are spread over the ranks.

Answers go to standard output in the order of the prompts, with a blank line between them.
"""

from __future__ import annotations

import logging
import math
import re
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rtp_llm_mori.cli.flags import add_flags, given_fields, spellings
from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)
Prepared = TypeVar("Prepared")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add(*spellings("prompt_file"), type=Path, metavar="FILE", help="UTF-8, one prompt a line, after any --prompt")
    add(*spellings("max_new_tokens"), type=int, default=128, metavar="N", help="for each answer (default: 128)")
    add("--temperature", type=float, default=0, metavar="T", help="sample at this temperature (default: 0, greedy)")
    add(*spellings("batch_size"), type=int, default=16, metavar="N", help="prompts a rank runs at once (default: 16)")
    add_rank_flags(parser)
    add_flags(parser)


def add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of activations and unquantised weights (default: the checkpoint's)",
    )
    parser.add_argument("--quantize", type=str.lower, choices=("mxfp4",), help="quantise the experts while loading")
    parser.add_argument("--verbose", action="store_true", help="say why other routers and executors were passed over")


def load_model(args: Namespace, device: torch.device, prepare: Callable[[Any], Prepared]) -> tuple[Any, Prepared]:
    """What the flags name, and what `prepare` made of it before its weights were read. Every rank calls this."""
    import torch.distributed as dist

    from rtp_llm_mori.hosts.transformers import from_pretrained
    from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries

    quiet_libraries(show_progress=dist.get_rank() == 0)
    if not args.verbose:
        for handler in logging.getLogger("rtp_llm_mori").handlers:
            handler.addFilter(_drop_details)
    prepared: list[Prepared] = []
    model = from_pretrained(
        args.model,
        dtype=args.dtype,
        device=device,
        quantize=args.quantize,
        before_weights=lambda model: prepared.append(prepare(model)),
        **given_fields(args),
    )
    return model, prepared[0]


def _drop_details(record: logging.LogRecord) -> bool:
    """A notice's reasons follow its first line. A warning keeps them."""
    if record.levelno <= logging.INFO:
        record.msg, record.args = record.getMessage().partition("\n")[0], ()
    return True


def run(args: Namespace) -> int:
    for name in ("max_new_tokens", "batch_size"):
        if getattr(args, name) < 1:
            raise ValueError(f"--{name} is {getattr(args, name)}; it must be at least 1")
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature is {args.temperature}; it must be 0, for greedy, or a positive number")
    if args.prompt_file:
        args.prompt += _read_prompts(args.prompt_file)
    if not args.prompt or not all(map(str.strip, args.prompt)):
        raise ValueError("a prompt is missing or empty; pass --prompt TEXT or --prompt_file FILE")
    for number, prompt in enumerate(args.prompt, 1):
        if re.search("[\ud800-\udfff]", prompt):  # as Python passes on bytes that it could not decode
            raise ValueError(f"prompt {number} is not UTF-8 text; set the terminal's encoding to UTF-8")
    return on_ranks(_answer_all, args)


def _read_prompts(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{file} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    if not (prompts := [line.strip() for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{file} is empty; write one prompt on each line")
    return prompts


def _answer_all(args: Namespace, device: torch.device) -> int:
    from rtp_llm_mori.hosts.transformers.generate import BAD_LOGITS, Generation

    prepare = partial(Generation, texts=args.prompt, new_tokens=args.max_new_tokens, temperature=args.temperature)
    model, generation = load_model(args, device, prepare)
    with model.moe_factory as factory:
        rank, size = factory.coordinator.rank, factory.coordinator.size
        wave_size = size * (args.batch_size if generation.can_batch else 1)
        start, produced, failed = time.perf_counter(), 0, []
        for first in range(0, len(generation.prompts), wave_size):
            wave = generation.prompts[first : first + wave_size]
            with factory.coordinator.all_or_none("answering"):
                mine = generation.run(wave[rank::size])
            by_rank = factory.coordinator.exchange("the answers", mine)
            for index in range(len(wave)):
                if (tokens := by_rank[index % size][index // size]) is None:
                    failed.append(str(first + index + 1))
                produced += len(tokens or ())
                if rank == 0:
                    separator = "\n" if first + index else ""
                    print(separator + generation.decode(tokens or []), flush=True)
        seconds = time.perf_counter() - start
    if failed:
        raise ValueError(f"no answer to prompt {', '.join(failed)}: {BAD_LOGITS}")
    if rank == 0:
        _log.info(
            f"{produced} tokens in {seconds:.1f} s, reading the prompts included: {produced / seconds:.1f} tokens/s"
        )
    return 0
