"""Answer prompts with a Transformers model whose experts are spread over the ranks.

Answers go to standard output in the order of the prompts, with a blank line between them.
"""

import logging
import math
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rtp_llm_mori.cli.launch import add_rank_flags, on_ranks
from rtp_llm_mori.config import add_flags, given_fields, spellings

_log = logging.getLogger(__name__)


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
    from rtp_llm_mori.hosts.transformers import from_pretrained
    from rtp_llm_mori.hosts.transformers.text import load_tokenizer, quiet_libraries

    rank, size = dist.get_rank(), dist.get_world_size()
    quiet_libraries(show_progress=rank == 0)
    model = from_pretrained(args.model, dtype=args.dtype, device=device, quantize=args.quantize, **given_fields(args))
    with model.moe_factory as factory:
        tokenizer = load_tokenizer(model)
        prompts = [_encode(tokenizer, prompt) for prompt in args.prompt]
        _check_lengths(prompts, args.max_new_tokens, model.config.get_text_config())
        start, produced = time.perf_counter(), 0
        for first in range(0, len(prompts), size * args.batch_size):
            wave = prompts[first : first + size * args.batch_size]
            by_rank = factory.peers.exchange("the answers", _generate(model, wave[rank::size], args))
            for index in range(len(wave) if rank == 0 else 0):
                tokens = by_rank[index % size][index // size]
                produced += len(tokens)
                print("\n" * bool(first + index) + tokenizer.decode(tokens, skip_special_tokens=True), flush=True)
        seconds = time.perf_counter() - start
    if rank == 0:
        _log.info(
            f"{produced} tokens in {seconds:.1f} s, reading the prompts included: {produced / seconds:.1f} tokens/s"
        )
    return 0


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def _check_lengths(prompts: list[list[int]], new_tokens: int, config: Any) -> None:
    context = getattr(config, "max_position_embeddings", None) or math.inf
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) + new_tokens > context:
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens and --max_new_tokens is {new_tokens}; "
                f"together they must fit the model's context of {context}"
            )


def _generate(model: Any, prompts: list[list[int]], args: Namespace) -> list[list[int]]:
    """Each prompt's new tokens, as far as its first end of text. `prompts` may be empty."""
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    pad = stops[0] if stops else 0
    width = max(map(len, prompts), default=0)
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    output = model.generate(
        ids.where(ids >= 0, pad),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=args.max_new_tokens,
        pad_token_id=pad,
        num_beams=1,
        **sampling,
    )
    answers = [row[width:] for row in output.tolist()]
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)] for row in answers]
