"""Plan where each layer's experts go, from a recorded load.

It writes a placement file and a picture beside it, and prints what the placement gains and costs. It needs no GPU.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path

from rtp_llm_mori.cli.flags import add_flags, given_fields, spellings
from rtp_llm_mori.config import MoeConfig

_MOST_RANKS = 1024


def add_arguments(parser: ArgumentParser) -> None:
    def add(name: str, about: str, **keywords: object) -> None:
        parser.add_argument(*spellings(name), help=about, **keywords)  # type: ignore[arg-type]

    count = partial(add, type=_count, metavar="N")
    add("load_file", "ours or SGLang's; several are added up", type=Path, nargs="+", required=True, metavar="FILE")
    count("ep_size", "ranks", required=True)
    add("out", "the placement file to write", type=Path, required=True, metavar="FILE")
    count("nodes", "machines, each with as many consecutive ranks (default: 1)", default=1)
    add_flags(parser, ("redundant_expert", "expert_group_num"))
    about = "Only the report uses these: moe_k (default: 8) for the copies sent, and the sizes for the spares' memory."
    report = parser.add_argument_group("the model", about)
    add_flags(report, ("moe_k", "hidden_size", "intermediate_size"))  # type: ignore[arg-type]
    report.add_argument(*spellings("topk_group"), type=_count, metavar="N", help="groups that one token may use")


def run(args: Namespace) -> int:
    from rtp_llm_mori.tools.balance.run import balance

    if args.ep_size == 1:
        raise ValueError("--ep_size is 1, and one rank has nothing to balance; pass the ranks that will share experts")
    if args.ep_size % args.nodes:
        raise ValueError(f"--nodes is {args.nodes}; it must divide --ep_size, {args.ep_size}")
    config = MoeConfig.from_env(**given_fields(args))
    balance(args.load_file, args.out, config, (args.ep_size // args.nodes,) * args.nodes, args.topk_group)
    return 0


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= _MOST_RANKS):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_RANKS}")
    return int(text)
