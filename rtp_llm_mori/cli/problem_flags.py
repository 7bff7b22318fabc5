"""The flags that `tune` and `bench` share: which layers to measure, and where."""

from __future__ import annotations

import logging
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Container
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from rtp_llm_mori.cli.flags import add_flags, add_format_flag, given_fields, left_off, spellings
from rtp_llm_mori.cli.launch import add_rank_flags, under_torchrun
from rtp_llm_mori.config import RUNTIME_FIELDS, SHAPE_FIELDS, MoeConfig

if TYPE_CHECKING:
    from rtp_llm_mori.measure.problem import Problem
    from rtp_llm_mori.measure.routing import RecordedLoad

MAX_TOKENS, MAX_SECONDS = 2**24, 10**6


def add_problem_flags(parser: ArgumentParser, without: Container[str]) -> None:
    add_rank_flags(parser)
    parser.add_argument("--model", nargs="+", default=[], help="take shape and format from these models' configs")
    add_flags(parser, SHAPE_FIELDS)
    parser.add_argument(
        "--shape", nargs="+", default=[], type=_shape, metavar="H,I,E,K", help="those four at once, for several shapes"
    )
    add_format_flag(parser, "of the weights (default: the model's, or bf16)")
    add = parser.add_argument
    add(*spellings("load_file"), type=Path, metavar="FILE", help="route by this recording of the experts' load")
    add(*spellings("load_layer"), type=int, nargs="+", metavar="N", help="its layer (default: of median imbalance)")
    add(*spellings("allow_busy"), action="store_true", help="even on GPUs that another job is using")
    runtime = (name for name in RUNTIME_FIELDS if name not in without)
    add_flags(parser, ("activation", "activation_dtype", "fp4_activations", "fp8_activations", *runtime))


def problems(args: Namespace, without: Container[str]) -> list[Problem]:
    """Each has every option that the flags and the environment set, so that it runs the same anywhere."""
    from rtp_llm_mori.measure.problem import Problem
    from rtp_llm_mori.strategy.select import check_libraries

    given = given_fields(args)
    by_flags = {name: given.pop(name) for name in SHAPE_FIELDS if name in given}
    if by_flags and args.model:
        raise ValueError(f"--model brings its own shape; drop --{', --'.join(by_flags)}")
    if (by_flags or not args.model + args.shape) and (missing := [it for it in SHAPE_FIELDS if it not in by_flags]):
        raise ValueError(f"give the layer's shape with --model, or add --{', --'.join(missing)}")
    formats = list(dict.fromkeys(args.format or [None]))
    shapes = [by_flags, *args.shape] if by_flags else args.shape
    found = [Problem(shape, format or "bf16") for shape, format in product(shapes, formats)]
    found += [Problem.of_model(name, format) for name, format in product(args.model, formats)]
    defaults, complete = MoeConfig().to_dict(), []
    for problem in found:
        config = MoeConfig.from_env(**problem.options | given | left_off(without))
        check_libraries(config)
        options = {name: value for name, value in config.to_dict().items() if value != defaults[name]}
        complete.append(replace(problem, options=options))
    # The widest first, since MoRI's heap is sized by the first layer and cannot grow.
    return sorted(complete, key=lambda problem: -problem.config.hidden_size)


def loads(args: Namespace, ep_size: int) -> list[RecordedLoad]:
    from rtp_llm_mori.measure.routing import recorded_loads

    if args.load_layer and not args.load_file:
        raise ValueError("--load_layer names a layer of --load_file; pass that too")
    return recorded_loads(args.load_file.expanduser(), args.load_layer, ep_size) if args.load_file else []


def is_first_process() -> bool:
    """Under torchrun the command runs once for each rank, and only one of them writes."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def quiet_factories() -> None:
    """Or every layer that is built would log its strategy."""
    logging.getLogger("rtp_llm_mori.factory").setLevel(logging.WARNING)


def up_to(most: int) -> Callable[[str], int]:
    """The type of a flag that takes a positive number."""

    def number(text: str) -> int:
        if not text.isdecimal() or len(text) > 30 or not 1 <= int(text) <= most:
            raise ArgumentTypeError(f"{text!r:.40} is not a whole number from 1 to {most}")
        return int(text)

    return number


def _shape(text: str) -> dict[str, int]:
    if len(sizes := text.split(",")) != len(SHAPE_FIELDS):
        raise ArgumentTypeError(f"{text!r} is not {','.join(SHAPE_FIELDS)}, such as 7168,2048,256,8")
    return {name: up_to(2**20)(size.strip()) for name, size in zip(SHAPE_FIELDS, sizes, strict=True)}
