"""Expert-parallel mixture-of-experts layers for inference engines on ROCm."""

from argparse import ArgumentParser
from collections.abc import Sequence
from importlib.metadata import distributions
from types import ModuleType

from rtp_llm_mori.cli import balance, bench, check, generate, rtp_llm, serve, sglang, trace, tune, vllm
from rtp_llm_mori.cli.console import INTERRUPTED, report, show_log

# Each has a docstring, `add_arguments(parser)` and `run(args)`.
COMMANDS: tuple[ModuleType, ...] = (check, generate, vllm, sglang, rtp_llm, serve, balance, tune, bench, trace)


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="rtp-llm-mori", description=__doc__)
    version = next((it.version for it in distributions(name=parser.prog)), "(not installed)")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name, about = module.__name__.rpartition(".")[2].replace("_", "-"), module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        command.set_defaults(run=module.run, passes_flags_on=getattr(module, "PASSES_FLAGS_ON", False))
        module.add_arguments(command)
    args, rest = parser.parse_known_args(argv)
    args.rest = rest
    if args.rest and not args.passes_flags_on:
        parser.error(f"unrecognized arguments: {' '.join(args.rest)}")
    show_log()
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        report(error)
        return 1
